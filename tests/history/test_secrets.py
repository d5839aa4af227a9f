import pytest
import yaml

from lit_rlhf.history.config import without_secrets
from lit_rlhf.history.secrets import masked

KEY = "sk-0a1b2c3d4e5f6g7h8i9j"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"kwargs: {{api_key: {KEY}, n: 1}}", {"kwargs": {"api_key": None, "n": 1}}),
        (f"Authorization: Bearer\n  {KEY}\nn: 1", {"Authorization": None, "n": 1}),
        (f"api_keys:\n- {KEY}", {"api_keys": None}),
        (f"a:\n- openai_key: {KEY}", {"a": [{"openai_key": None}]}),
        (f"api_key_env: {KEY}", {"api_key_env": None}),
        (f"url: https://{KEY}@host/v1?key={KEY}&n=1", {"url": "https://host/v1?key=***&n=1"}),
        (f"# api_key: {KEY}\nn: 1", {"n": 1}),
        (f"n: 1\napi_key: [{KEY}\n", {"n": 1}),
    ],
)
def test_a_key_is_left_out_however_it_is_written(text, shown):
    assert KEY not in without_secrets(text) and yaml.safe_load(without_secrets(text)) == shown


def test_what_only_resembles_a_key_stays_to_the_letter():
    text = """# A remark
per_token: 0.001
answer_key: solution
eos_token: <|reserved_special_token_0|>
api_key_env: JUDGE_API_KEY
system_prompt: |
  password: swordfish
"""
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (f'Got {{"api_key": "{KEY}", "n": 1}}', 'Got {"api_key": ***, "n": 1}'),
        (f"Got Namespace(hf_token='{KEY[:9]}", "Got Namespace(hf_token=***"),
        (f"Cannot read '{{password: {KEY}}}'", "Cannot read '{password: ***}'"),
        ("Cannot read my_secret: unexpected token: a", "Cannot read my_secret: unexpected token: a"),
    ],
)
def test_a_message_that_quotes_options_is_masked(message, shown):
    assert masked(message) == shown

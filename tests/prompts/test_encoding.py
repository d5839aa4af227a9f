import pytest

from lit_rlhf import UsageError
from lit_rlhf.prompts import lengths, loading, store
from lit_rlhf.prompts.batches import TrainingBatches
from lit_rlhf.prompts.columns import Columns, Record
from lit_rlhf.prompts.encoding import PromptEncoder, decode_response
from lit_rlhf.prompts.loading import load_prompts
from lit_rlhf.rollout import Prompt
from tests.tiny import build_tokenizer

CHAT = Prompt([{"role": "user", "content": "a b"}])


def tokens(prompt, **options):
    tokenizer = build_tokenizer(adds_bos=True)
    (encoded,) = PromptEncoder(tokenizer, **options).encode([prompt])
    return " ".join(tokenizer.convert_ids_to_tokens(list(encoded.ids)))


def test_every_prompt_has_exactly_one_opening_token():
    assert tokens(CHAT) == tokens(Prompt("a b"), chat=True) == "<s> a b m"
    assert tokens(Prompt("a b")) == tokens(Prompt("<s> a b")) == "<s> a b"


def test_a_system_prompt_goes_first_unless_there_is_one():
    assert tokens(Prompt("a"), system_prompt="k") == "<s> k a m"
    assert tokens(Prompt([{"role": "system", "content": "j"}, *CHAT.content]), system_prompt="k") == "<s> j a b m"


def test_chat_without_a_template_is_refused():
    tokenizer = build_tokenizer()
    tokenizer.chat_template = None
    with pytest.raises(UsageError, match="no chat template"):
        PromptEncoder(tokenizer).encode([CHAT])


def load(train, val=(), tokenizer=None, **options):
    tables = [[[{"prompt": prompt} for prompt in prompts]] if prompts else [] for prompts in (train, val)]
    loaded = load_prompts(*tables, Columns(), PromptEncoder(tokenizer or build_tokenizer(), **options))
    return loaded.train.through(loaded.encoder.encode), loaded.longest


def test_a_long_prompt_is_dropped_and_counted_or_refused():
    prompts = ["a " * length for length in (10, 16, 17)]
    with pytest.warns(UserWarning, match="1 of 3 prompts are over the limit of 16"):
        kept, longest = load(prompts, max_tokens=16)

    assert [len(prompt.ids) for prompt in kept] == [10, 16] and longest == 16
    with pytest.raises(UsageError, match="row 3 has 17"):
        load(prompts, max_tokens=16, overlong="refuse")
    with pytest.raises(UsageError, match="3 of 3"):
        load(prompts, max_tokens=9)


def test_a_huge_prompt_is_judged_by_its_start(monkeypatch):
    monkeypatch.setattr(lengths, "_PROBE", 256)
    with pytest.warns(UserWarning, match="1 of 3 prompts .*row 2 has far more"):
        kept, _ = load(["a", "b " * 2000, "c" + " " * 4000 + "d"], max_tokens=16)
    assert [len(prompt.ids) for prompt in kept] == [1, 2]


@pytest.mark.parametrize(
    ("overlong", "text", "chat"),
    [
        ("cut_left", "<s> d e f g h", "<s> k f g h m"),
        ("cut_right", "<s> a b c d e", "<s> k a b c m"),
        ("cut_middle", "<s> a b f g h", "<s> k a g h m"),
    ],
)
def test_a_cut_spares_the_opening_token_the_system_prompt_and_the_call_to_answer(overlong, text, chat):
    prompt, options = Prompt("a b c d e f g h"), {"max_tokens": 6, "overlong": overlong}
    assert (tokens(prompt, **options), tokens(prompt, system_prompt="k", **options)) == (text, chat)
    with pytest.warns(UserWarning, match="1 of 1 prompts .* are cut"):
        assert [len(each.ids) for each in load([prompt.content], **options)[0]] == [6]
    with pytest.raises(UsageError, match="row 1 cannot be cut to 6 tokens"):
        load([prompt.content], system_prompt="k k k k", **options)


@pytest.mark.parametrize("options", [{}, {"system_prompt": "k k k"}])
def test_a_large_file_is_tokenised_only_where_a_prompt_may_be_too_long(monkeypatch, options):
    monkeypatch.setattr(lengths, "MEASURED_EXACTLY", 0)
    tokenise, seen = PromptEncoder.tokenise, []
    monkeypatch.setattr(
        PromptEncoder, "tokenise", lambda self, prompts: seen.extend(prompts) or tokenise(self, prompts)
    )
    prompts = ["b c"] * 600 + ["a " * 15, [{"role": "user", "content": "a " * 21}], "a " * 21]

    with pytest.warns(UserWarning, match="2 of 603 prompts .*row 602 has"):
        kept, longest = load(prompts, max_tokens=20, **options)

    assert len(seen) == 3 + 2  # the doubtful ones, and a frame for text and for chat
    assert len(kept) == 601 and max(len(prompt.ids) for prompt in kept) == longest == 15 + 5 * bool(options)


def test_a_token_that_the_model_lacks_is_found_at_the_start(monkeypatch):
    monkeypatch.setattr(lengths, "MEASURED_EXACTLY", 0)
    with pytest.raises(UsageError, match="row 2 has the token id 15"):
        load(["a", "m"], vocabulary=15, max_tokens=50)


def test_arguments_reach_the_chat_template_and_one_that_cannot_is_named():
    tokenizer = build_tokenizer()
    tokenizer.chat_template += "{% if enable_thinking is false %} l{% endif %}"
    (prompt,), _ = load(["a"], tokenizer=tokenizer, chat=True, template_args={"enable_thinking": False})

    assert tokenizer.decode(prompt.ids) == "<s> a m l"
    with pytest.warns(UserWarning, match="'enable_thinkng', which has no effect: the chat template"):
        load(["a"], tokenizer=tokenizer, chat=True, template_args={"enable_thinkng": False})
    with pytest.warns(UserWarning, match="no prompt is a chat"):
        load(["a"], tokenizer=tokenizer, template_args={"enable_thinking": False})


def test_validation_prompts_that_are_trained_on_get_a_warning(usage_warnings):
    load(["a", "b"], ["c"])
    assert not usage_warnings()
    with pytest.warns(UserWarning, match="1 of 2 validation prompts are training prompts too .*row 2 is .*row 3"):
        load(["a", "b", "d e", "d e"], ["c", [{"role": "user", "content": "D e "}]])


def test_the_rewards_check_every_kind_of_row_in_a_large_file(monkeypatch):
    monkeypatch.setattr(loading, "CHECKED_IN_FULL", 2)
    others = [{"answer": "1"}] * 3 + [{"answer": 1}, {"answer": 1, "data_source": "s"}, {"answer": 1}, {}, {}]
    train = [{"prompt": "a", **row} for row in others]

    loaded = load_prompts([train], [[{"prompt": "b"}]], Columns(), PromptEncoder(build_tokenizer()))

    assert [prompt.origin[-1] for prompt in loaded.to_check] == list("1" + "124578")


def test_prompts_beyond_what_memory_holds_come_back_in_any_order(monkeypatch):
    monkeypatch.setattr(store, "_IN_MEMORY", 100)
    prompts = store.PromptStore.of(Record(str(number), number, {}, "") for number in range(100))

    assert [prompts[row].ground_truth for row in (99, 0, 47, -2)] == [99, 0, 47, 98]
    assert [prompt.content for prompt in prompts[30:][:20]] == [str(number) for number in range(30, 50)]


def test_a_response_joins_up_with_a_text_prompt():
    assert decode_response(build_tokenizer(), Prompt("a", ids=(3,)), (4, 5)) == " b c"
    assert decode_response(build_tokenizer(), CHAT, (4, 5)) == "b c"


def test_each_epoch_has_every_prompt_once_in_a_new_order_with_new_seeds():
    batches = TrainingBatches([Prompt(str(number)) for number in range(12)], size=4, seed=0, shuffle=True)
    epochs = [[batches.advance() or batch for batch in batches] for _ in range(2)]
    orders = [[int(prompt.content) for batch in epoch for prompt in batch.prompts] for epoch in epochs]

    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12)) and orders[0] != orders[1]
    assert len({batch.seed for epoch in epochs for batch in epoch}) == 6


def test_looking_ahead_shows_the_batches_that_come_and_moves_nothing():
    batches = TrainingBatches([Prompt(str(number)) for number in range(11)], size=4, seed=0, shuffle=True)
    foreseen = [batches.current(ahead) for ahead in range(6)]

    for batch in foreseen:
        assert (batches.current().prompts, batches.current().seed) == (batch.prompts, batch.seed)
        batches.advance()

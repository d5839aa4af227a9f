"""The shell reader, against bash itself where bash can be run safely."""

import os
import shutil
import subprocess
import sys

import pytest

from lit_rlhf.errors import UsageError
from lit_rlhf.verl.launch import read_launch
from lit_rlhf.verl.shell import Evaluator

ENVIRONMENT = {"HOME": "/home/me", "SET": "from outside", "EMPTY": ""}
# Each ends by calling `show`.
SCRIPTS = [
    r"""A=1; B="$A two"; show $A $B "$B" '$B' \$B "a\"b\c" a\ b "" x#y # comment""",
    "show a=1 \\\n   b=2\\\n c=3 d='x,'\\\n'y'",
    """show ${X:-1} ${SET:-1} "${EMPTY:-e}" "${EMPTY-e}" ${X:+p} ${SET:+p} "${X:-"a $HOME"}" ${X:-${Y:-deep}}""",
    """L=${L:-'["a","b"]'}; M=${M:-['a','b']}; : ${N:=5}; show "$L" $M $N k=['c','d'] "${Q:-'q'}" ~/x""",
    "a=1024; b=$((a * 2)); show $(((a + b) * 3)) $((b / 3)) $((-7 / 2)) $((2**10 % 7)) $(($a > 9 ? 1 : 2)) $((1<<4))",
    """A=(a=1 "b=2 3"\n # c=3\n +d=[x,y]\n); A+=(e); E=(); show "${A[@]}" ${A[1]} "${A[*]}" ${#A[@]} "${E[@]}" $A""",
    """P=/m/Qwen-7B.v1.bin; show ${P##*/} ${P%.*} ${P%%.*} ${P#*/} ${P//\\//_} ${P/m/n} ${P,,} ${P:3:4} ${#P}""",
    """show "$@" $# $1 "$2" x"$@"y "${@:2}"; shift; show $* ${2:-none}""",
    """A="x=1 \\\n y=2"; A+=" z=3"; export B=b; declare -a C=(c d); show $A $B ${C[-1]} $UNSET ${E[@]+"${E[@]}"}""",
    """if [ "$SET" = no ]; then A=1; elif [[ $HOME == /home/* && ! -z $SET ]]; then A=2; else A=3; fi; show $A""",
    """[ -n "$X" ] && A=1 || A=2; [ 3 -gt 2 -a a != b ] && B=1; [[ 1.0 =~ ^1([.]0+)?$ ]] && C=1; show $A $B $C""",
    """n=4; if ((n % 2 == 0)) && { false || true; }; then show even; fi; [[ ab == "a*" ]] || show literal""",
    """case "$1" in\n a | fir*) A=1 ;;\n (*)\n A=2\n ;;\nesac\ncase $X in "") B=none;; esac; show $A $B""",
    """f() {\n local a=$1; [ $a = b ] && return; show $a "$@"\n}\nfunction g { f "$@" z; }\nf b; g c; show $1""",
    """npu() { [ "$SET" = npu ]; }; if npu; then show npu; else show gpu; fi; ! npu && show again""",
    """f() { [ $1 = a ] && return 0; [ $1 = b ] || return; return 3; }; for x in a b c; do f $x || show $x; done""",
    """n=1; f() { local n=2 m; m=3; show $n $m; }; f; show $n $m""",
    """set -- x "y z"; show "$@"; set -e; show $1; set --; show $#""",
    """for n in 1 2 3 4; do [ $n = 2 ] && continue; [ $n = 4 ] && break; A+=($n); done; show ${A[@]}""",
    """while [[ $# -gt 0 ]]; do case $1 in first) F=yes; shift;; *) R=$1; shift 1;; esac; done; show $F "$R" """,
    """cat <<EOF >/dev/null\nit's "odd\nEOF\nX=1 show a 2>&1 | cat; show b > /dev/stdout; exit 0; show c""",
    """C="show a='b c'"; eval "$C"; set -eu""",
    """D=d; N=n; show f=$D/$N.parquet e=$D-$N-x k=[$D,$N]; for f in $D/$N.x; do show $f; done""",
    """export L="${L:-['console','wandb']}"; show a=1 && show $L 2>/dev/null c=3""",
]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_reads_a_script_as_bash_runs_it(script):
    arguments = ["first", "sec ond"]
    show = "show() { printf '%s\\1' \"$@\"; echo; }\n"
    ran = subprocess.run(
        ["bash", "-c", show + script, "run.sh", *arguments],
        env=ENVIRONMENT | {"PATH": os.defpath},
        capture_output=True,
        text=True,
    )
    expected = [line.split("\1")[:-1] for line in ran.stdout.splitlines()]

    commands = Evaluator(script, "run.sh", arguments, ENVIRONMENT).commands

    assert expected and not ran.stderr
    assert [command.arguments[1:] for command in commands if command.arguments[0] == "show"] == expected


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(script, *arguments, encoding="utf-8"):
        (tmp_path / "run.sh").write_bytes(script.encode(encoding))
        return read_launch(["run.sh", *arguments])

    return read


@pytest.mark.parametrize(
    "script",
    [
        "python3 -m verl.trainer.main_ppo a.b=1 +c.d=2 $@ 2>&1 | tee log",
        "ray job submit --address=x --runtime-env=e.yaml -- python3 -m verl.trainer.main_ppo a.b=1 +c.d=2",
        "mkdir -p logs && HYDRA_FULL_ERROR=1 nohup python -u verl/trainer/main_ppo.py a.b=1 +c.d=2 > log &",
        'RUN=(uv run python)\n"${RUN[@]}" -m verl.trainer.main_ppo --config-name ppo_trainer.yaml a.b=1 +c.d=2',
        'X=1\nsrun --nodes=1 bash -c "cd /w; python -m verl.trainer.main_ppo a.b=$X \\\n +c.d=2"',
        "\ufeffcd v || exit\r\nexec > >(tee log)\r\npython -m verl.trainer.main_ppo \\\r\n a.b=1 \\\r\n +c.d=2\r\n",
        "echo main_ppo x.y=0\npython prepare.py --n=3\npython -m verl.trainer.main_ppo a.b=1 +c.d=2",
    ],
)
def test_it_finds_the_launch(launch, script):
    found = launch(script)
    assert (found.overrides, found.notes) == (["a.b=1", "+c.d=2"], [])


def test_keys_come_from_a_command_in_any_form():
    command = "python3 -m verl.trainer.main_ppo a.b=1 +c.d=2"
    for arguments in (command.split(), [command], command.split()[3:], ["a.b=1 \\\n +c.d=2"]):
        assert read_launch(arguments).overrides == ["a.b=1", "+c.d=2"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_arguments_reach_the_script_and_override_it(launch, encoding):
    found = launch("main_ppo a.n=$1 a.b=1", "8", "a.b=2", encoding=encoding)
    assert found.overrides == ["a.n=8", "a.b=1", "a.b=2"]


@pytest.mark.parametrize(
    ("script", "override", "note"),
    [
        ("D=$(probe && echo npu || echo gpu)\nmain_ppo a.b=$D", "a.b=gpu", "line 1: $(...) is not run"),
        ("if probe; then A=1; else A=2; fi\nmain_ppo a.b=$A", "a.b=2", "line 1: its test"),
        ("probe && A=1 || A=2\nmain_ppo a.b=$A", "a.b=2", "line 1: its test"),
        ("case $(probe) in a) A=1;; *) A=2;; esac\nmain_ppo a.b=$A", "a.b=2", "line 1: its case"),
        ("\n[ -f /no/data ] || exit 1\nmain_ppo a.b=1", "a.b=1", "line 2: the script would stop"),
        ("source common.sh\nmain_ppo a.b=1", "a.b=1", "sources is not read"),
        ("for lr in 1 2; do main_ppo a.b=$lr; done", "a.b=1", "launches verl 2 times"),
        ("main_ppo a.b=1 \\\n # c.d=2 \\\n e.f=3 \\\n g.h=4", "a.b=1", "so verl never got e.f, g.h"),
        ("main_ppo --config-name=mine a.b=1", "a.b=1", "config mine is not read"),
        ("main_ppo a.b=1 $(cat more)", "a.b=1", "$(cat ...) is not KEY=VALUE"),
        ("python -m recipe.dapo.main_dapo a.b=1", "a.b=1", "main_dapo has code and defaults of its own"),
        ("while true; do sleep 1; done; for ((i=0;i<2;i++)); do x; done; main_ppo a.b=1", "a.b=1", "its test"),
    ],
)
def test_what_it_assumes_is_noted(launch, script, override, note):
    found = launch(script)
    assert found.overrides == [override] and len(found.notes) == 1 and note in found.notes[0]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("a=1\nb='open\n", "line 2 lacks a closing '"),
        ("\nif true; then\n a=1\n", "line 2 lacks its fi"),
        ("A=(a b\n", "line 1 opens a list"),
        ("a=${b", "lacks a closing }"),
        ("echo a\nfi", "line 2 has a stray fi"),
        ("print(1)", "stray ("),
        ("a &&", "stray end"),
        ("f() { f; }; f", "nests too deeply"),
        ("while true; do :; done", "has not ended"),
        ("A=x; while true; do A=$A$A; done", "A grows past"),
        ("A=" + "x" * 100_000 + "; B=${A//x/$A}", "A grows past"),
        ('f() { f "$@" "$@"; }; f ' + "x" * 1000, "words grow past"),
        ("shift " + "9" * 5000 + "; echo ${" + "9" * 5000 + "}; [[ a =~ a{99999999999} ]]", "Found no"),
        ("PAR1\0\0", "not text"),
        ("#" * (2**20 + 1), "too long"),
        ("torchrun -m verl.trainer.fsdp_sft_trainer data.train_files=a", "Found no `python -m verl"),
    ],
    ids=lambda value: value[:20],
)
def test_a_script_that_cannot_be_read_is_refused_with_the_cause(launch, script, cause):
    with pytest.raises(UsageError) as error:
        launch(script)
    assert cause in str(error.value)


def test_it_needs_no_torch():
    code = "import sys; from lit_rlhf.cli import main; main(['from-verl', 'a.b=1']); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0

"""`check` and `convert` in two processes on loopback."""

import json

import chex
import pytest
from flax.traverse_util import flatten_dict

import synth_flax
from synth_flax.conversion.converting import convert
from tests.runs import TINY_GPT2, write_text
from tests.training.test_processes import finish, start  # noqa: F401

pytestmark = [pytest.mark.pod, pytest.mark.usefixtures("devices")]
# Runs several commands in one process, since starting one takes longer than they do. The keys
# that join the hosts come last. Host 1 has a dot product that is wrong.
COMMANDS = """
import json, sys
import click
from synth_flax.attention import attend
from synth_flax.cli.main import main
from synth_flax.training import checking
from synth_flax.parallel import agreement

agreement.SECONDS_TO_LEAVE = 3600  # A command that fails would end the process.
checking.VARIANTS = []
right = attend.attend
if "parallel.process_id=1" in sys.argv:
    attend.attend = lambda *arguments, **options: 2 * right(*arguments, **options)
for command in json.loads(sys.argv[1]):
    try:
        main([*command, *sys.argv[2:]], standalone_mode=False)
        print("passed", flush=True)
    except click.ClickException as error:
        print("failed:", error.message, flush=True)
"""


def test_two_hosts_check_and_convert_together(start, tmp_path, bucket):  # noqa: F811
    (tmp_path / "commands.py").write_text(COMMANDS)
    keys = [f"data.train={write_text(tmp_path / 'a.txt')}", "convert.tokens=256"]
    keys += ["convert.gate_steps=8", "convert.match_steps=4"]
    keys += ["model.attention=random", "train.log_every=1", "train.batch_size=2"]
    out, recovering = bucket.url("out"), [*keys, "convert.count=1", "train.steps=2"]
    converting = ["convert", str(TINY_GPT2), out, "parallel.fsdp=2"]
    by_heads = ["convert.cache_share=0.9", "train.steps=0"]
    commands = [
        ["check", "model.size=micro", f"workdir={bucket.url('run')}"],
        ["check", "seed=HOST"],
        [*converting, *keys, "convert.fit_steps=1HOST"],
        [*converting, *keys, "train.steps=0", "model.attention=random+dot_product"],
        [*converting, *recovering],
        [*converting, *recovering, "--overwrite"],
        ["convert", str(TINY_GPT2), bucket.url("heads"), "parallel.fsdp=2", *keys, *by_heads],
        ["evaluate", str(TINY_GPT2), f"data.eval={tmp_path}/HOST.txt"],
    ]
    for host in 0, 1:
        write_text(tmp_path / f"{host}.txt", seed=host)
    lead, other = finish(start(tmp_path / "commands.py", json.dumps(commands), hosts=2))

    for output in lead, other:
        ends = [line for line in output.splitlines() if line.startswith(("passed", "failed:"))]
        assert ends[:2] == [f"failed: 1 of {count} checks found a fault" for count in (3, 1)]
        assert "convert.fit_steps is 11 on host 1" in ends[2] and "holds another run" in ends[4]
        assert ends[3] == ends[5] == ends[6] == "passed"
        assert "the digest of data.eval" in ends[7] and "on host 1" in ends[7]
    assert "2 × cpu on 2 hosts" in lead
    assert "wrong values for full rows of 64 tokens on host 1" in lead
    assert "seed is 1 on host 1" in lead and "FAULT" not in other
    assert not bucket.names("run")

    alone = bucket.url("alone")
    convert(str(TINY_GPT2), alone, recovering)
    variables = [flatten_dict(synth_flax.load(path).variables) for path in (out, alone)]
    # The first token has one key, so its logit has no effect, and Adam moves it by rounding alone.
    for own in variables:
        own |= {path: own[path].at[:, 0, 0].set(0) for path in own if path[-1] == "table"}
    chex.assert_trees_all_close(*variables, atol=1e-3)

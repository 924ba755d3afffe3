"""Finds the examples of a page, and runs them in order. CONTRIBUTING.md describes the notes on them."""

import functools
import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import torch
from launch import environment

ROOT = Path(__file__).parent.parent
SECONDS = 300
FENCE = re.compile(
    r"^(?P<notes>(?: *<!--.*-->\n+)*)(?P<fence> *(?:```+|~~~+))(?P<language>.*)\n"
    r"(?P<code>(?:.*\n)*?)(?P=fence)$",
    re.MULTILINE,
)
PROGRAMS = {"python", "sh", "rust"}
DATA = {"", "text", "json", "yaml", "toml"}
# The tests run on the command that is built already, and are themselves `scripts/test`.
SHELL = """
cargo() { if [ "$1 $2 $3" = "run --release --" ]; then weightplane "${@:4}"; else command cargo "$@"; fi; }
scripts/test() { :; }
"""


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str
    notes: dict[str, str]

    @property
    def is_runnable(self):
        return "not run" not in self.notes and ("needs" not in self.notes or torch.cuda.is_available())


def blocks(page):
    """The programs of `page`, and the files that they use. A block that would go untested is an error."""
    text, found = page.read_text(), []
    for match in FENCE.finditer(text):
        notes = dict(re.findall(r"<!-- *([^:>]*):? *(.*?) *-->", match["notes"]))
        line = text.count("\n", 0, match.start("code"))
        block = Block(page, line, match["language"].strip(), textwrap.dedent(match["code"]), notes)
        place = f"{page.name}:{line}"
        if not notes.keys() <= {"ranks", "file", "needs", "not run"} or not all(notes.values()):
            raise ValueError(f"{place}: unknown or empty note in {notes}; see CONTRIBUTING.md")
        if notes.get("needs", "cuda") != "cuda":
            raise ValueError(f"{place}: a block can need only cuda; for others write <!-- not run: why -->")
        is_mislabelled = not block.language and re.match(r"(weightplane|import|from|scripts/)\b", block.code)
        if block.language not in PROGRAMS | DATA or is_mislabelled:
            raise ValueError(f"{place}: label the block as one of {sorted(PROGRAMS | DATA - {''})}")
        if block.language in PROGRAMS or "file" in notes:
            found.append(block)
    return found


def run(examples, folder):
    """The exit status of a process that runs `examples` in `folder`. Its Python blocks share their names."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "transformers.models.llama.modeling_llama"])
    env = environment() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    # Only now, since a first build may take longer than a page is given.
    crate = _crate() if any(block.language == "rust" for block in examples) else None
    process = context.Process(target=_run_all, args=(examples, folder, env, crate))
    process.start()
    process.join(SECONDS)
    if process.is_alive():
        os.killpg(process.pid, signal.SIGKILL)
        process.join()
    return process.exitcode


@functools.cache
def _crate():
    """The library as `scripts/test` builds it."""
    command = ["cargo", "test", "--locked", "--workspace", "--no-run", "--message-format=json"]
    for message in map(json.loads, subprocess.check_output(command, cwd=ROOT).splitlines()):
        for name in message.get("filenames", ()):
            if re.search(r"/libweightplane(-\w+)?\.rlib$", name):
                return Path(name)
    raise LookupError("cargo built no weightplane library")


def _run_all(examples, folder, env, crate):
    os.setsid()
    os.chdir(folder)
    os.environ.update(env)
    # Threads would not survive the forks that make ranks.
    torch.set_num_threads(1)
    names = {"__name__": "__main__"}
    for block in examples:
        print(f"running {block.page.name}:{block.line}", file=sys.stderr, flush=True)
        if "file" in block.notes:
            Path(block.notes["file"]).write_text(block.code)
        elif block.language == "sh":
            subprocess.run(["bash", "-euo", "pipefail", "-c", SHELL + block.code], check=True)
        elif block.language == "rust":
            build = ["rustc", "--edition=2024", f"--extern=weightplane={crate}", f"-L{crate.parent}"]
            subprocess.run([*build, "-o", "example", "-"], input=block.code, text=True, check=True)
            subprocess.run(["./example"], check=True)
        elif "ranks" in block.notes:
            _run_on_ranks(block, names, int(block.notes["ranks"]))
        else:
            _execute(block, names)


def _execute(block, names, **env):
    os.environ.update(env)
    # The blank lines make a traceback point into the page.
    exec(compile("\n" * block.line + block.code, block.page, "exec"), names)


def _run_on_ranks(block, names, world):
    job, fork = environment() | {"WORLD_SIZE": str(world)}, multiprocessing.get_context("fork")
    ranks = [
        fork.Process(target=_execute, args=(block, names), kwargs=job | {"RANK": str(rank)})
        for rank in range(world)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        sys.exit(f"the ranks ended with {[rank.exitcode for rank in ranks]}")

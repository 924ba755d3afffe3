"""Every fault gets an error that names the cause, and leaves nothing behind."""

import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import flip_bit, llama_tensors, tree, weights, write_model

import weightplane as wp


@pytest.fixture
def bundles(tmp_path):
    """Tied, with several checksum blocks in each file, so that some blocks hold only replicas."""
    tensors = llama_tensors(hidden=64, kv=32, vocab=6000, tied=True)
    wp.split(write_model(tmp_path / "model", tensors), tmp_path / "bundles", tp=2, pp=2)
    return tmp_path / "bundles"


@pytest.fixture
def refused(cli, tmp_path):
    def check(*args, words, **kwargs):
        before = tree(tmp_path)
        message = cli.fails(*args, **kwargs)
        assert all(word in message for word in words), message
        assert tree(tmp_path) == before

    return check


@pytest.fixture
def unusable(refused, bundles, tmp_path):
    def check(*words):
        refused("merge", bundles, "-o", tmp_path / "new/out", words=words)
        refused("split", bundles, "--workers", 2, "-o", tmp_path / "new/out", words=words)
        refused("verify", bundles, words=words)
        with pytest.raises(wp.Error, match=words[0]):
            wp.load(bundles)

    return check


@pytest.mark.parametrize("position", [3, 20, 200_000, -1], ids=["length", "header", "replica", "last"])
def test_a_flipped_bit_in_the_weights(bundles, unusable, position):
    flip_bit(weights(bundles, "rank3"), position)
    unusable("rank3-node/model/reduced.safetensors", "damaged", "checksum")


def test_damage_names_the_tensor_and_spares_other_ranks(bundles):
    flip_bit(weights(bundles, "rank0"), 200_000)
    with pytest.raises(wp.CorruptError, match=r"model\.embed_tokens\.weight"):
        wp.load(bundles, rank=0)
    assert wp.load(bundles, rank=1)


def test_a_flipped_bit_in_any_other_file(bundles, out):
    generator = random.Random(0)
    for path in (bundles / "rank2-node/model").iterdir():
        for position in generator.choices(
            range(path.stat().st_size), k=40 if path.name == "bundle.json" else 2
        ):
            flip_bit(path, position)
            with pytest.raises(wp.Error, match=f"rank2-node/model/{path.name}"):
                wp.verify(bundles)
            with pytest.raises(wp.Error, match=f"rank2-node/model/{path.name}"):
                wp.merge(bundles, out)
            flip_bit(path, position)
    wp.merge(bundles, out)


def test_a_truncated_bundle(bundles, unusable):
    weights(bundles, "rank1").write_bytes(weights(bundles, "rank1").read_bytes()[:-2])
    unusable("rank1-node", "truncated")


def test_a_missing_bundle(bundles, unusable):
    shutil.rmtree(bundles / "rank2-node")
    unusable("rank2-node", "missing")
    assert wp.load(bundles, tp=2, pp=2, rank=3)
    with pytest.raises(wp.NotFoundError, match="rank2-node"):
        wp.load(bundles, tp=2, pp=2, rank=2)


def test_a_bundle_without_its_manifest_does_not_open_unchecked(bundles, unusable):
    (bundles / "rank0-node/model/bundle.json").unlink()
    unusable("rank0-node/model/bundle.json")
    with pytest.raises(wp.NotFoundError, match=r"bundle\.json"):
        wp.load(bundles / "rank0-node/model")


def test_weights_swapped_between_ranks(bundles, unusable):
    for name in ("reduced.safetensors", "reduced.checksums"):
        shutil.copy(bundles / "rank0-node/model" / name, bundles / "rank1-node/model" / name)
    unusable("rank1-node", "damaged")


def test_bundles_of_two_splits(tmp_path, bundles, unusable):
    wp.split(tmp_path / "model", bundles, tp=4, worker="rank3", force=True)
    unusable("different splits", "tp=2 pp=2", "tp=4")


def test_a_rank_among_many_checks_its_bundle_against_the_first_alone(tmp_path):
    for value, name in enumerate(["bundles", "others"]):
        model = tmp_path / f"{name}.safetensors"
        wp.save({f"layers.{n}.weight": torch.full((2,), n + value) for n in range(65)}, model)
        wp.split(model, tmp_path / name, pp=65)
    bundles = tmp_path / "bundles"
    (bundles / "rank7-node").rename(tmp_path / "own")
    (tmp_path / "others" / "rank7-node").rename(bundles / "rank7-node")
    assert wp.load(bundles, rank=64)["layers.64.weight"].tolist() == [64, 64]
    for share in ({"rank": 7}, {"rank": 0, "pp": 2}):
        with pytest.raises(wp.MismatchError, match="rank7-node"):
            wp.load(bundles, **share)


def test_one_bundle_is_not_a_model_to_merge_or_split(bundles, refused, out):
    refused("merge", bundles / "rank0-node", "-o", out, words=["rank1-node, rank2-node, rank3-node"])
    refused("split", bundles / "rank0-node", "--workers", 2, "-o", out, words=["missing"])
    refused("merge", bundles, bundles / "rank0-node", "-o", out, words=["both the bundle"])


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"ghost": "part.safetensors"}, ['"ghost"', "does not hold it"]),
        ({"ghost": "gone.safetensors"}, ["gone.safetensors"]),
        ({"lm_head.weight": "../model/part.safetensors"}, ["outside the folder"]),
        ({"lm_head.weight": "/part.safetensors"}, ["outside the folder"]),
    ],
)
def test_a_bad_index(model, tensors, refused, out, entry, words):
    (model / "model.safetensors").rename(model / "part.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors") | entry}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    refused("split", model, "--workers", 2, "-o", out, words=words)


@pytest.mark.parametrize("force", [[], ["--force"]])
def test_an_output_that_is_an_input(tmp_path, bundles, refused, force):
    model, words = tmp_path / "model", ["would replace the input"]
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "link.safetensors").symlink_to(model / "model.safetensors")
    for output in (model, tmp_path / "link", tmp_path, model / "../model"):
        refused("split", model, "--workers", 2, "-o", output, *force, words=words)
    refused(
        "split", tmp_path / "link", "--workers", 2, "--worker", "worker0", "-o", model, *force, words=words
    )
    refused("split", tmp_path / "link.safetensors", "--workers", 2, "-o", model, *force, words=words)
    refused("split", bundles, "--tp", 2, "-o", bundles, *force, words=words)
    for output in (bundles, bundles / "rank1-node/model", weights(bundles, "rank0")):
        refused("merge", bundles, "-o", output, *force, words=words)
    refused("convert", model, "-o", tmp_path / "link.safetensors", *force, words=words)


def test_only_earlier_output_is_replaced_and_only_with_force(cli, tmp_path, bundles, refused):
    split = ("split", tmp_path / "model", "--workers", 2, "-o", bundles)
    refused(*split, words=["already exists", "--force"])
    (bundles / "thesis.tex").write_text("years of work")
    refused(*split, "--force", words=["thesis.tex"])
    (bundles / "thesis.tex").unlink()
    bundles.chmod(0o700)
    cli(*split, "--force")
    assert sorted(path.name for path in bundles.iterdir()) == ["worker0-node", "worker1-node"]
    assert bundles.stat().st_mode & 0o777 == 0o700


def test_a_write_that_fails_keeps_the_earlier_output(tmp_path, bundles, refused):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    args = ("split", tmp_path / "model", "--tp", 2, "-o", bundles, "--force")
    refused(*args, words=["reduced.safetensors", "File too large"], preexec_fn=limit_file_size)


@pytest.mark.parametrize("vocab", [6000, 60000], ids=["while writing", "while reserving"])
def test_a_full_disk(cli, tmp_path, out, vocab):
    model = write_model(tmp_path / "model", llama_tensors(vocab=vocab))
    out.mkdir()
    script = 'mount -t tmpfs -o size=512k none "$1" || exit 77;'
    script += '"$2" split "$3" --workers 2 -o "$1/b"; echo $?; ls -A "$1"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", out, cli.program, model]
    result = subprocess.run(command, capture_output=True, text=True) if shutil.which("unshare") else None
    if not result or result.returncode:
        pytest.skip("a small file system cannot be mounted here")
    assert result.stdout == "1\n"
    assert "No space left on device" in result.stderr


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    tensors = {
        f"layers.{layer}.weight": torch.full((4 << 20,), layer, dtype=torch.uint8) for layer in range(16)
    }
    return write_model(tmp_path_factory.mktemp("large") / "model", tensors)


@pytest.mark.parametrize("runs", [12, pytest.param(100, marks=pytest.mark.full)])
def test_kill_9_at_any_moment_leaves_a_whole_output(cli, tmp_path, large, out, runs):
    def command(workers):
        return [cli.program, "split", large, "--workers", str(workers), "-o", out, "--force"]

    started = time.monotonic()
    subprocess.run(command(2), check=True, capture_output=True)
    took = time.monotonic() - started
    killed = 0
    for run in range(runs):
        process = subprocess.Popen(command(2 + run % 3), stdout=subprocess.DEVNULL)
        time.sleep(1.2 * took * run / runs)
        process.kill()
        killed += process.wait() == -signal.SIGKILL
        wp.verify(out, against=large)
    assert killed
    subprocess.run(command(2), check=True, capture_output=True)
    assert not [path for path in tmp_path.rglob("*.safetensors") if out not in path.parents]


@pytest.mark.parametrize("interface", ["command", "python"])
def test_ctrl_c_stops_the_job_and_clears_up(cli, tmp_path, out, interface):
    # A sparse file, so that the job is long but the test is not.
    size = 1 << 40
    header = json.dumps(
        {
            f"layers.{n}.w": {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
            for n, (start, end) in enumerate([(0, 8), (8, size)])
        }
    ).encode()
    model = tmp_path / "huge.safetensors"
    with model.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    script = "import sys, weightplane; weightplane.split(*sys.argv[1:], workers=2, worker='worker0')"
    command = {
        "command": [cli.program, "split", model, "--workers", "2", "--worker", "worker0", "-o", out],
        "python": [sys.executable, "-c", script, model, out],
    }[interface]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while not out.exists() and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    try:
        assert "interrupt" in process.communicate(timeout=20)[1].lower()
    finally:
        process.kill()
    assert process.returncode == {"command": 130, "python": -signal.SIGINT}[interface]
    assert list(tmp_path.iterdir()) == [model]


def test_force_spares_a_folder_that_holds_no_model(model, out, refused):
    out.mkdir()
    for name in ("README.md", "config.json", "train_config.json"):
        (out / name).write_text("mine")
    for source in (model, model / "model.safetensors"):
        refused("convert", source, "-o", out, "--force", words=["README.md, config.json, train_config.json"])


def test_force_replaces_a_side_file_only_with_its_like(cli, model, tensors, out, refused):
    cli("convert", model, "-o", out, "--max-shard-size", "20kB")
    cli("convert", model, "-o", out, "--force")
    (out / "additional_chat_templates").mkdir()
    for name in ("mine_config.json", "additional_chat_templates/tools.jinja"):
        (out / name).write_bytes(b"{}\r\n")
    refused("convert", model, "-o", out, "--force", words=["mine_config.json", "templates/tools.jinja"])

    before = tree(out)
    wp.save({"a": torch.ones(1)}, out, force=True)
    assert [name for name, data in before.items() if tree(out)[name] != data] == ["model.safetensors"]
    (out / "additional_chat_templates/notes.txt").write_text("mine")
    with pytest.raises(wp.ExistsError, match=r"templates/notes\.txt"):
        wp.save(tensors, out, force=True)


@pytest.mark.parametrize(
    "name",
    ["my-node/model/notes.txt", "rank0-node/run.sh", "rank0-node/model/run.py", "rank0-node/model/a/b"],
)
def test_force_spares_a_users_file_at_any_depth(tmp_path, bundles, refused, name):
    (bundles / name).parent.mkdir(parents=True, exist_ok=True)
    (bundles / name).write_text("mine")
    split = ("split", tmp_path / "model", "--tp", 2, "-o", bundles, "--force")
    refused(*split, words=[name.removesuffix("/b")])
    if name.startswith("rank0"):
        refused(*split, "--worker", "rank0", words=["not earlier output"])


def test_damaged_bundles_can_be_replaced(cli, tmp_path, bundles):
    (bundles / "rank0-node/model/bundle.json").unlink()
    (bundles / "rank1-node/model/bundle.json").write_text("{")
    shutil.rmtree(bundles / "rank2-node/model")
    cli("split", tmp_path / "model", "--tp", 2, "-o", bundles, "--force")
    cli("verify", bundles)


@pytest.mark.parametrize("worker", [[], ["--worker", "worker0"]])
def test_a_file_is_no_folder_for_bundles(model, out, refused, worker):
    out.write_text("mine")
    refused("split", model, "--workers", 2, *worker, "-o", out, "--force", words=[f"{out} is a file"])


def test_a_lone_bundle_must_fit_what_is_in_the_folder(tmp_path, model, tensors, out, refused):
    wp.split(model, out, workers=2, worker="worker0")
    lone = ("split", model, "--worker", "worker1", "--workers")
    refused(*lone, 3, "-o", out, "--dry-run", words=["different splits"])
    for taken in (write_model(tmp_path / "other", tensors), out / "worker0-node"):
        refused(*lone, 2, "-o", taken, "--force", words=["a model of its own"])
    (model / "tokenizer.json").write_text("{}")
    refused(*lone, 2, "-o", out, words=["different versions of tokenizer.json"])


def test_one_bundle_says_which_rank_it_is(bundles):
    with pytest.raises(wp.MismatchError, match="is the bundle of rank 1, not of rank 0"):
        wp.load(bundles / "rank1-node", rank=0)

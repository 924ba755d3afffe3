"""Every example in the README and the manual runs, and every link in them leads somewhere."""

import re
import shutil
from pathlib import Path

import doc_pages
import numpy as np
import pytest
import recsdk_files
import torch
from doc_pages import ROOT
from experts_jobs import tiny
from helpers import llama_tensors, write_model

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """What examples may take to be in their folder."""
    folder, sizes = tmp_path_factory.mktemp("inputs"), {"hidden": 24, "width": 24, "kv": 24}
    config = {"num_hidden_layers": 28, "intermediate_size": 24}
    config |= {"num_attention_heads": 12, "num_key_value_heads": 12}
    tensors = llama_tensors(28, **sizes)
    write_model(folder / "my-model", tensors, **config)
    write_model(folder / "tuned", llama_tensors(28, seed=1, **sizes), **config)
    adapter = {f"model.layers.0.adapter.{way}.weight": torch.ones(24, 24) for way in ("up", "down")}
    write_model(folder / "my-adapted-model", tensors | adapter, model_type="my_model", **config)
    tiny("gpt_oss", num_local_experts=8, head_dim=8).save_pretrained(folder / "my-moe")

    torch.save({name: each.float() for name, each in tensors.items()}, folder / "pytorch_model.bin")
    shutil.copy(Path(__file__).parent / "fixtures/FL_global_model.pt", folder)
    shutil.copy(Path(__file__).parent / "federated/nvflare_client.py", folder / "client.py")

    trace = np.random.default_rng(0).lognormal(size=(4, 2, 256))
    for name, loads in {"monday": trace[0], "tuesday": trace[1], "trace": trace}.items():
        np.save(folder / f"{name}.npy", loads)

    saves = [("base", 100), ("delta", 300)]
    for kind, step in saves:
        recsdk_files.write_save(folder / "saved", kind, step, {"users": recsdk_files.table([1, step])})
    recsdk_files.write_index(folder / "saved", saves)
    return folder


@pytest.mark.parametrize("page", [each for each in PAGES if doc_pages.blocks(each)], ids=lambda it: it.name)
def test_the_examples_run(page, inputs, tmp_path):
    examples = doc_pages.blocks(page)
    runnable = [block for block in examples if block.is_runnable]
    if not runnable:
        pytest.skip(str(examples[0].notes))
    assert doc_pages.run(runnable, shutil.copytree(inputs, tmp_path / "page")) == 0


@pytest.mark.parametrize(
    "example",
    [
        "```python\nassert 1 == 2\n```",
        "```sh\nweightplane inspect absent | cat\ntrue\n```",
        "<!-- ranks: 2 -->\n```python\nimport os\nassert os.environ['RANK'] == '0'\n```",
        "- In a list:\n\n  ```sh\n  false\n  ```",
    ],
)
def test_a_broken_example_fails(tmp_path, example):
    (page := tmp_path / "page.md").write_text(f"# Title\n\n```sh\ntouch ran\n```\n\n{example}\n")
    assert doc_pages.run(doc_pages.blocks(page), tmp_path) == 1
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "example",
    [
        "```bash\nls\n```",
        "```\nweightplane --help\n```",
        "<!-- skip -->\n```sh\nls\n```",
        "<!-- not run -->\n```sh\nls\n```",
    ],
)
def test_no_example_is_passed_over_without_a_reason(tmp_path, example):
    (page := tmp_path / "page.md").write_text(f"{example}\n")
    with pytest.raises(ValueError, match=r"page\.md:\d"):
        doc_pages.blocks(page)


def test_links_lead_to_files_and_headings():
    broken = []
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for path, anchor in re.findall(r"\]\((?!\w+://)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []

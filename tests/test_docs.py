"""The README and the docs: their snippets run, their links lead somewhere, and their signatures are the code's."""

import ast
import builtins
import importlib
import inspect
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megablocks.layers import moe
from scripts.build_hub import build_hub
from tests.layers.reference import clear_losses

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB = ROOT / "docs/hub.md"
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
DOWNLOADS = re.compile(r"\b(from_pretrained|get_kernel)\(")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def snippets(page):
    """Each Python block, after as many empty lines as lie above it, so that a traceback points into the page."""
    text = page.read_text()
    blocks = [block for block in FENCE.finditer(text) if block[2] in ("python", "py")]
    return ["\n" * text.count("\n", 0, block.start(3)) + textwrap.dedent(block[3]) for block in blocks]


def run(page):
    """Runs a page's snippets in order, in one namespace. One that downloads has its imports run and names checked."""
    namespace = {"__name__": "snippet"}
    for source in snippets(page):
        for package in ("transformers", "peft", "trl", "kernels", "megatron", "torchtitan"):
            if re.search(rf"^(from|import) {package}\b", source, re.MULTILINE):
                pytest.importorskip(package)
        tree, used = ast.parse(source.replace("/path/to/checkout", "."), page), set()
        if DOWNLOADS.search(source):
            names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
            used = {name.id for name in names} - {name.id for name in names if isinstance(name.ctx, ast.Store)}
            tree.body = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        exec(compile(tree, page, "exec"), namespace)
        assert not used - {*namespace, *dir(builtins)}, "a snippet that downloads uses undefined names"


@pytest.fixture
def reader(page, monkeypatch, tmp_path):
    """An empty folder, no GPU and, for a page that uses torch.distributed, a gloo group of one rank."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed = any("torch.distributed" in source for source in snippets(page))
    if distributed:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    clear_losses()
    yield
    clear_losses()
    if distributed:
        dist.destroy_process_group()


@each([page for page in PAGES if snippets(page) and page != HUB])
def test_snippets_run_and_leave_no_losses_behind(page, reader):
    run(page)
    assert not moe.get_load_balancing_loss()


def test_the_hubs_snippets_run_after_make_hub(tmp_path):
    """In a process of its own: other tests load a tree with the same operator namespace."""
    pytest.importorskip("kernels")
    build_hub(tmp_path / "build", None)
    settings = dict(PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)), HF_HUB_OFFLINE="1")
    command = [sys.executable, "-c", "from tests.test_docs import HUB, run; run(HUB)"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, **settings, "CUDA_VISIBLE_DEVICES": ""}, check=True)


@each([ROOT / "README.md"])
def test_the_first_example_is_a_whole_step(page, reader):
    namespace = {}
    exec(snippets(page)[0], namespace)
    assert len(namespace["optimizer"].state) == len(list(namespace["layer"].parameters())) > 0
    assert not moe.get_load_balancing_loss()


@pytest.mark.parametrize(
    "source, error", [("y = x + 1", NameError), ("model = AutoModel.from_pretrained('name')", AssertionError)]
)
def test_an_undefined_name_is_noticed(tmp_path, source, error):
    page = tmp_path / "page.md"
    page.write_text(f"- An item\n\n  ```python\n  {source}\n  ```\n")
    with pytest.raises(error):
        run(page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


@pytest.mark.parametrize("module", ["routing", "gpt_oss"])
def test_a_page_gives_every_signature(module):
    text = " ".join((ROOT / "docs" / f"{module.replace('_', '-')}.md").read_text().replace('"', "'").split())
    package = importlib.import_module(f"megablocks.{module}")
    for name in package.__all__:
        parameters = inspect.signature(getattr(package, name)).parameters.values()
        assert f"{name}({', '.join(str(each.replace(annotation=each.empty)) for each in parameters)})" in text


@pytest.mark.parametrize("module, page", [("megablocks", "api.md"), ("megablocks.functional", "functional.md")])
def test_a_page_names_every_public_name(module, page):
    code = re.findall(r"`([^`\n]+)`", FENCE.sub("", (ROOT / "docs" / page).read_text()))
    named = {"__version__", *re.findall(r"\w+", " ".join(code))}
    assert not set(importlib.import_module(module).__all__) - named

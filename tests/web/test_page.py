"""The page in a real browser, and the server behind it. Starting one is slow, so one test walks through them all."""

import base64
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import httpx2
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from fake_hub import TOKEN, hub  # noqa: F401
from samples import LLAMA

MARKUP = "<img src=x onerror=window.hit=1>${window.hit=1}<b>{{x}}</b>"
NANOTRON = """\
model:
  dtype: bfloat16
  model_config:
    {hidden_size: 512, intermediate_size: 1024, num_hidden_layers: 4, num_attention_heads: 8, vocab_size: 4001}
parallelism: {dp: 2, tp: 2, pp: 2, pp_engine: 1f1b}
tokens: {sequence_length: 1024, micro_batch_size: 3, batch_accumulation_per_replica: 2}
optimizer: {zero_stage: 1}
"""
PLUGIN = """
import os, time
from pydantic import Field
from llmmem import SettingsGroup, hookimpl

class Trouble(SettingsGroup):
    title = "third party"
    trouble: str | None = Field(None, description="what should go wrong")

@hookimpl
def llmmem_register(registry):
    registry.settings.append(Trouble)

@hookimpl
def llmmem_prepare(model):
    trouble = model.settings[Trouble].trouble or ""
    if trouble == "crash":
        os._exit(1)
    if trouble == "hog":
        held = b"x" * 600 * 2**20
        time.sleep(60)
    if trouble == "hang":
        time.sleep(60)
    if trouble.startswith("/"):
        model.assume(open(trouble).read())
"""
SECONDS = 40
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PROXIED = {"X-Forwarded-For": "127.0.0.1"}


@dataclass
class Site:
    url: str
    folder: Path
    process: subprocess.Popen

    def ask(self, headers=None, **question):
        return httpx2.post(f"{self.url}/ask", json=question, headers=headers, timeout=120, trust_env=False).json()

    def document(self, **question):
        reply = self.ask(**question)
        assert "error" not in reply, reply
        return json.loads(base64.b64decode(re.search(r'base64,([^"]+)', reply["html"])[1]))


@pytest.fixture
def site(hub, tmp_path):  # noqa: F811
    hub.add("acme/tiny", {"config.json": LLAMA})
    hub.add("acme/gated", {"config.json": LLAMA}, gated=True)
    (tmp_path / "secret.txt").write_text("the server's secret")
    plugins = tmp_path / "plugins"
    (plugins / "trouble-1.dist-info").mkdir(parents=True)
    (plugins / "trouble.py").write_text(PLUGIN)
    (plugins / "trouble-1.dist-info" / "METADATA").write_text("Name: trouble\nVersion: 1\n")
    (plugins / "trouble-1.dist-info" / "entry_points.txt").write_text("[llmmem]\ntrouble = trouble\n")
    words = [sys.executable, "-m", "llmmem", "web", "--port", "0", "--workers", "3"]
    words += ["--time_limit", str(SECONDS), "--memory_limit", "500MiB"]
    path = os.pathsep.join(filter(None, [str(plugins), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_TOKEN": TOKEN}
    with subprocess.Popen(words, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Site(re.search(r"http://\S+", process.stdout.readline())[0], tmp_path, process)
        finally:
            process.terminate()


@pytest.fixture
def page():
    expect.set_options(timeout=45_000)
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=path, args=BROWSER_FLAGS)
        yield browser.new_page(viewport={"width": 1366, "height": 900})
        browser.close()


def test_the_page(site, page, hub, cli, subtests):  # noqa: F811
    errors, addresses = [], []
    site.ask(want="fill")  # waits for the workers to be warm
    pool = ThreadPoolExecutor()
    hang = pool.submit(site.ask, model="acme/tiny", values={"trouble": "hang"})  # others are served meanwhile
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    for visit in (pasted_nanotron, named_model_on_each_tab, uploaded_config, bad_config, markup, example_on_a_phone):
        with subtests.test(visit.__name__):
            page.goto(site.url)
            visit(page, site, cli)
    assert errors == []
    assert [url for url in addresses if not url.startswith((site.url, "file:", "data:", "blob:"))] == []
    for check in (tokens, no_files_served, troubled_jobs):
        with subtests.test(check.__name__):
            check(site, hub)
    assert f"{SECONDS} seconds" in hang.result()["error"]
    assert site.document(tab="params", model="acme/tiny")["model"] == "acme/tiny"


def field(page, name):
    return page.locator(f"#setting-{name}").locator("input, textarea")


def shown_command(page, text):
    """Wait for the answer whose command line holds this text."""
    expect(page.locator("#result:not(.stale) .command")).to_contain_text(text)
    return page.locator(".command").inner_text()


def downloaded(page):
    with page.expect_download() as download:
        page.get_by_role("link", name="Download JSON").click()
    return download.value.path().read_text()


def equals_the_command_line(page, site, cli, text):
    words = shlex.split(shown_command(page, text), comments=True)
    with chdir(site.folder):
        outcome = cli(*words[1:], "--json")
    assert downloaded(page).replace('    "trouble": null,\n', "") == outcome.out  # only the server has that plugin
    return outcome.json


def is_drawn(page, *plots):
    for plot in plots:
        expect(page.locator(f"[data-plot={plot}] .main-svg .trace").first).to_be_attached()


def pasted_nanotron(page, site, cli):
    (site.folder / "config.yaml").write_text(NANOTRON)
    page.locator("#config textarea").fill(NANOTRON)
    expect(field(page, "micro_batch_size")).to_have_value("3")
    expect(field(page, "sequence_length")).to_have_value("1024")
    expect(page.locator(".verdict h2")).to_have_text("FITS on a100-80gb")
    is_drawn(page, "breakdown", "step", "stages")
    document = equals_the_command_line(page, site, cli, "--config config.yaml")
    expect(page.locator(".figures")).to_contain_text(f"{document['device_bytes'] / 2**30:.2f} GiB of")
    step = page.locator("[data-plot=step]")
    for phase in ("forward", "backward", "optimizer"):
        expect(step.locator(".annotation-text", has_text=phase)).to_be_visible()
    step.hover(position={"x": 150, "y": 150})
    expect(step.locator(".hovertext")).to_contain_text("layers.")

    page.get_by_role("button", name="Many GPUs").click()
    expect(field(page, "pp")).to_have_value("2")
    field(page, "micro_batch_size").fill("5")
    field(page, "micro_batch_size").press("Enter")
    assert equals_the_command_line(page, site, cli, "--micro_batch_size 5")["settings"]["tp"] == 2
    field(page, "pp").fill("")
    field(page, "pp").press("Enter")
    assert equals_the_command_line(page, site, cli, "--hidden_size 512")["settings"]["pp"] == 1


def named_model_on_each_tab(page, site, cli):
    page.locator("#model input").fill("acme/tiny")
    page.locator("#estimate").click()
    shown_command(page, "llmmem train acme/tiny")
    page.get_by_role("button", name="Shape").click()
    expect(field(page, "hidden_size")).to_have_value("128")
    page.get_by_role("button", name="Third party").click()
    expect(field(page, "trouble")).to_be_visible()
    for tab, command, plots in [
        ("Summary", "summary", ["sizes"]),
        ("Training", "train", ["breakdown", "step"]),
        ("Inference", "infer", ["breakdown", "step", "context"]),
        ("Parameters", "params", []),
        ("FLOPs", "flops", []),
        ("Plan", "plan train", []),
    ]:
        page.get_by_role("tab", name=tab).click()
        equals_the_command_line(page, site, cli, f"llmmem {command} acme/tiny")
        is_drawn(page, *plots)
        expect(field(page, "engine")).to_be_visible(visible=tab == "Inference")
    page.locator("#goal input").click()
    page.get_by_role("option", name="the largest batch").click()
    best = equals_the_command_line(page, site, cli, "--maximize micro_batch_size")["best"]
    expect(page.locator(".verdict h2")).to_contain_text(f"{best:,}")
    is_drawn(page, "tried")


def uploaded_config(page, site, cli):
    (site.folder / "config.json").write_text(json.dumps(LLAMA))
    with page.expect_file_chooser() as chooser:
        page.locator("#upload").click()
    chooser.value.set_files(site.folder / "config.json")
    equals_the_command_line(page, site, cli, "llmmem train config.json")


def bad_config(page, site, cli):
    text = "parallelism: {dp: 2\nmodel: ["
    page.locator("#config textarea").fill(text)
    page.locator("#estimate").click()
    expect(page.locator("#status.error")).to_contain_text("line")
    expect(page.locator("#config textarea")).to_have_value(text)
    page.locator("#config textarea").fill(NANOTRON)
    expect(page.locator(".verdict")).to_be_visible()
    field(page, "sequence_length").fill("long")
    page.locator("#estimate").click()
    expect(page.locator("#status.error")).to_contain_text("such as 2048 or 8k")
    expect(field(page, "sequence_length")).to_have_value("long")


def markup(page, site, cli):
    page.locator("#model input").fill(MARKUP)
    page.locator("#estimate").click()
    expect(page.locator("#status.error")).to_contain_text(MARKUP)
    page.locator("#config textarea").fill(f"{NANOTRON}{json.dumps(MARKUP)}: 1\n")
    expect(page.locator(".report")).to_contain_text(MARKUP)
    assert (page.evaluate("window.hit"), page.locator("#answer img").count()) == (None, 0)

    folder = site.folder / MARKUP.replace("/", "")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(LLAMA))
    assert cli("summary", folder, "--html", site.folder / "report.html").status == 0
    page.goto((site.folder / "report.html").as_uri())
    is_drawn(page, "sizes")
    expect(page.locator(".heading")).to_contain_text(folder.name)
    expect(page.locator("[data-plot=sizes]")).to_contain_text(folder.name)
    assert (page.evaluate("window.hit"), page.locator("img").count()) == (None, 0)


def example_on_a_phone(page, site, cli):
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_role("button", name="ResNet-50").click()
    expect(page.locator(".report")).to_contain_text("25,557,032")  # torchvision's published count
    expect(page.locator(".heading")).to_be_in_viewport()
    expect(page.get_by_role("tab", name="Summary")).to_have_attribute("aria-selected", "true")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def tokens(site, hub):  # noqa: F811
    question = {"tab": "params", "model": "acme/gated"}
    assert site.document(**question)["model"] == "acme/gated"  # the machine's own user
    assert site.document(**question, token=TOKEN, headers=PROXIED)["model"] == "acme/gated"
    for headers in (PROXIED, {"Host": "llmmem.example"}):
        hub.requests.clear()
        assert "gated" in site.ask(**question, headers=headers)["error"]
        assert {request.authorization for request in hub.requests} == {None}
    assert not (hub.cache / "models--acme--gated").exists()


def no_files_served(site, hub):  # noqa: F811
    secret = site.folder / "secret.txt"
    with httpx2.Client(base_url=site.url, trust_env=False) as client:
        for path in (f"/gradio_api/file={secret}", "/gradio_api/file=secret.txt", f"/static/%2e%2e/{secret}"):
            assert client.get(path).status_code == 404
        assert client.post("/gradio_api/upload", files={"files": b"x"}).status_code == 404
        assert client.post("/ask", json={"config": "x" * 3_000_000}).status_code == 413
    assert "open no file" in site.ask(model="acme/tiny", values={"trouble": str(secret)})["error"]
    for name in ("trust_remote_code", "cache_dir"):
        assert name in site.ask(model="acme/tiny", values={name: "x"})["error"]
    addresses = {
        item.laddr.ip for item in psutil.Process(site.process.pid).net_connections() if item.status == "LISTEN"
    }
    assert addresses == {"127.0.0.1"}


def troubled_jobs(site, hub):  # noqa: F811
    def count(layers):
        return site.document(tab="params", model="acme/tiny", values={"num_layers": str(layers)})["parameters"]

    def troubled(trouble):
        return site.ask(model="acme/tiny", values={"trouble": trouble})["error"]

    # A block: query and output 128 x 128, key and value 128 x 64, three MLP matrices 128 x 384, and two norms.
    block, rest = 2 * 128 * 128 + 2 * 128 * 64 + 3 * 128 * 384 + 2 * 128, 2 * 1024 * 128 + 128
    with ThreadPoolExecutor(8) as pool:
        crash, hog = (pool.submit(troubled, trouble) for trouble in ("crash", "hog"))
        assert list(pool.map(count, range(1, 6))) == [rest + layers * block for layers in range(1, 6)]
        assert "crashed" in crash.result()
        assert "500.00 MiB" in hog.result()
    assert count(2) == rest + 2 * block

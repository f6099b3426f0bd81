"""The --html page, in a real browser."""

import json
import shutil
import unittest

from playwright.sync_api import sync_playwright

from tests.cases import model_for
from tests.models import PIECES, Model, some_ids
from tests.reference.outside import SMOLLM2
from tests.support import Case, commas
from tests.texts import real_text


@unittest.skipUnless(shutil.which("chromium"), "Chromium is not installed")
class Page(Case):
    def open(self, *command):
        path = self.path("page.html")
        self.output(*command, "--html", path)
        if not hasattr(self, "browser"):
            self.browser = self.enter(sync_playwright()).chromium.launch(executable_path=shutil.which("chromium"))
        page, trouble = self.browser.new_page(viewport={"width": 1500, "height": 1000}), []
        page.on("console", lambda message: trouble.append(message.text))
        page.on("pageerror", trouble.append)
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        self.addCleanup(self.assertEqual, trouble, [])
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready=true]")
        return page, path

    def number(self, page, selector):
        return float(page.inner_text(selector).replace("−", "-"))

    def expect_cell(self, page, command, layer, head, query, key):
        want = self.json(*command, "--layer", layer, "--head", head, "--explain", f"{query},{key}")
        self.assertEqual(page.inner_text("#head-name"), f"Layer {layer}, head {head}")
        self.assertAlmostEqual(self.number(page, "#score"), want["score"], delta=1e-3)
        self.assertAlmostEqual(self.number(page, "#weight"), want["weight"], delta=1e-4)
        self.assertAlmostEqual(
            self.number(page, "#unrotated"), sum(pair["unrotated"] for pair in want["pairs"]), delta=1e-3
        )
        for text, pair in zip(page.locator(".contribution").all_text_contents(), want["pairs"], strict=True):
            self.assertAlmostEqual(float(text.replace("−", "-")), pair["contribution"], delta=0.006)
        return want

    def click_cell(self, page, count, query, key):
        side = page.locator("#map").bounding_box()["width"]
        page.click(
            "#map", position={"x": side * (0.15 + 0.85 * (key + 0.5) / count), "y": side * 0.85 * (query + 0.5) / count}
        )

    def test_smollm2(self):
        command = ["inspect", SMOLLM2, "--ids", commas(self.ids(SMOLLM2, real_text()[:999])[:64])]
        page, path = self.open(*command)
        self.assertLess(path.stat().st_size, 15e6)
        page.get_by_label("layer 11, head 4").click()
        self.click_cell(page, 64, 40, 33)
        want = self.expect_cell(page, command, 11, 4, 40, 33)

        page.fill("#together", "777")
        self.assertEqual(page.inner_text("#positions"), "q at 817, k at 810")
        self.assertAlmostEqual(self.number(page, "#score"), want["score"], delta=1e-3)
        page.fill("#apart", "0")
        self.assertAlmostEqual(self.number(page, "#score"), self.number(page, "#unrotated"), delta=1e-3)

        page.focus("#map")
        page.keyboard.press("ArrowDown"), page.keyboard.press("ArrowLeft")
        self.expect_cell(page, command, 11, 4, 41, 32)
        page.get_by_label("layer 11, head 4").press("ArrowDown")
        self.assertEqual(page.inner_text("#head-name"), "Layer 12, head 4")

        light = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.click("#theme"), page.check("#hide"), page.check("#log"), page.select_option("#measure", "induction")
        self.assertNotEqual(page.evaluate("getComputedStyle(document.body).backgroundColor"), light)

    def test_variants_and_narrowed_pages(self):
        for name in "phi3-longrope", "gemma3-nested", "smollm3-sliding":
            command = ["inspect", model_for(name).folder(self.path()), "--ids", commas(some_ids(40))]
            for layer, narrowing in (0, []), (1, ["--layer", 1, "--head", 4]):
                page, _ = self.open(*command, *narrowing)
                page.get_by_label(f"layer {layer}, head 4").click()
                self.click_cell(page, 40, 30, 27)
                self.expect_cell(page, command, layer, 4, 30, 27)

    def test_tokens_stay_text(self):
        hostile = ["</script><script>alert(1)</script>", "<!--", "<img▁src=x>", "\"'`${1}", "世界", "🧭", "\x1b[31m"]
        folder = Model().folder(self.path("<b>&"), pieces=[*PIECES, *hostile])
        ids = [1, 3 + 0xE4, *range(len(PIECES), len(PIECES) + len(hostile))]
        page, _ = self.open("inspect", folder, "--ids", commas(ids))
        for i, text in enumerate(["<s>", "\\xE4", *hostile]):
            self.click_cell(page, len(ids), i, 0)
            self.assertEqual(
                page.text_content("#query"), f"{i} “{text.replace('▁', ' ').replace(chr(27), chr(92) + 'x1B')}”"
            )
        self.assertEqual((page.title(), page.locator("script, img").count()), ("Attention in <b>&", 2))
        self.assertNotIn(str(self.folder), json.dumps(page.content()))

"""A newcomer's first run: two clicks from an empty workspace to the report on a real model."""

from browser import SUGGESTED_MODEL, button, option, region, status, watched_page
from playwright.sync_api import expect

from studio import Studio

RUN_PATIENCE_MS = 900_000


def test_two_clicks_lead_to_a_report_of_a_real_models_improvement(smollm2, tmp_path):
    assert smollm2 == SUGGESTED_MODEL
    with Studio(tmp_path / "workspace") as studio, watched_page(studio) as page:
        page.goto("/")
        button(page, "Try it on a sample").click()
        for choice in ("Teach answers", "LoRA", "Quick try"):
            expect(option(page, choice)).to_be_checked()
        expect(region(page, "Time")).to_contain_text("30 steps")
        button(page, "Start training").click()

        expect(status(page)).to_be_visible()
        verdict = region(page, "Verdict")
        expect(verdict.or_(page.locator(".notice.bad")).first).to_be_visible(timeout=RUN_PATIENCE_MS)
        assert verdict.is_visible(), page.get_by_role("main").inner_text()
        expect(verdict).to_have_attribute("data-verdict", "better")
        scores = region(page, "Score: Exact match").locator("dd").all_text_contents()
        base, tuned = (float(score.removesuffix("%")) for score in scores)
        assert base <= 10 and tuned >= 50, scores
        worst = region(page, "Rows").get_by_role("article").first
        for model in ("Base model", "Tuned model"):
            expect(worst.get_by_role("group", name=model, exact=True).locator(".text")).not_to_be_empty()

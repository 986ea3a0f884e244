"""The timeline of a run that loses a rank."""

import pytest
from browser import page_of, region, watched_page
from playwright.sync_api import expect

from studio import Studio

RECIPE = {"model": "models/letters", "data.train": "data/questions.csv", "train.steps": 8, "train.batch": 4}


@pytest.mark.parametrize(
    ("shadow", "recovery"),
    [("auto", "Went on from its shadows in"), ("false", "Went back to its checkpoint of step 3")],
)
def test_the_timeline_says_what_a_lost_rank_cost(furnished, stand_in, tmp_path, shadow, recovery):
    faults = tmp_path / "faults"
    faults.mkdir()
    (faults / "kill:forward:6:1").touch()
    environment = stand_in.environment(OMP_NUM_THREADS=1, SHARDTUNE_DRILL=faults)
    with Studio(furnished, env=environment) as studio, watched_page(studio) as page:
        run = studio.submit("pair", RECIPE | {"checkpoint.every": 3, "fault_tolerance.shadow": shadow}, nproc=2)
        studio.wait_for(run, lambda now: now["status"] == "finished")
        page.goto(page_of(run, "replicas"))
        events = region(page, "Events").last
        expect(events.get_by_role("row", name="Started again on 2 ranks")).to_have_count(1)
        expect(events.get_by_role("row", name=recovery).get_by_role("cell").first).to_have_text("5")
        expect(page.get_by_role("img", name="took steps 1 to 8")).to_be_visible()

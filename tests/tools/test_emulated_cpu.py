"""What `./run test-emulated` takes for a pass. Booting the emulator is left to that command."""

import pytest
from emulated_cpu.bochs import FEATURES, failure

STARTED = f"guest: features {' '.join(FEATURES)}\n"
PASSED = "[  PASSED  ] 3 tests.\n"


def test_a_program_that_ends_well_with_every_feature_passes():
    assert failure(f"{STARTED}{PASSED}\nguest: exit status 0\nreboot: Power down\n") is None


@pytest.mark.parametrize(
    ("output", "reason"),
    [
        ("", "did not start"),
        ("chroot: no such file\nguest: exit status 0\n", "did not start"),
        (f"{STARTED.replace(' amx-int8', '')}{PASSED}guest: exit status 0\n", "lacks amx-int8"),
        (f"{STARTED}{PASSED}", "did not end"),
        (f"{STARTED}{PASSED}guest: exit status 132\n", "status 132"),
    ],
)
def test_all_else_fails_with_its_reason(output, reason):
    assert reason in failure(output)

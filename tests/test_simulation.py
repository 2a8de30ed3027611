"""The real engine on simulated storage: every scripted race, and random runs. See sim/."""

import json
import os
import subprocess

import pytest

SIMULATOR = os.environ["MEMWAL_SIMULATOR"]
SEEDS = 200


def simulate(*arguments):
    done = subprocess.run([SIMULATOR, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("race", simulate("race").split())
def test_a_scripted_race_breaks_no_promise(race):
    assert json.loads(simulate("race", race))["counts"]["reads"] > 0


def test_random_runs_meet_every_fault_and_break_no_promise():
    counts = json.loads(simulate("seeds", str(SEEDS)))
    assert counts["seeds"] == SEEDS
    assert {"Crash", "Fail", "LandLate", "Pause", "PowerLoss", "Slow"} <= counts.keys()
    assert {"forwarded", "column changes", "late keys"} <= counts.keys()


@pytest.mark.parametrize("seed", ["1", "2", "3"])
def test_a_seed_makes_the_same_calls_at_the_same_times(seed):
    assert simulate("seed", seed) == simulate("seed", seed)

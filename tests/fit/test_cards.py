"""What `--assume-gpu` reads, and how close its cards' predictions come to published speeds."""

import pytest

from benchmarks.published import comparisons, median_and_worst
from fitserve.fit.cards import CARDS, GEFORCE, assumed_cards, find_card
from fitserve.fit.sizes import GiB, MiB


@pytest.mark.parametrize(
    ("text", "name", "gigabytes"),
    [
        ("RTX 3090", "RTX 3090", 24),
        ("3090", "RTX 3090", 24),
        (" NVIDIA GeForce RTX 3090 ", "RTX 3090", 24),
        ("rtx3090ti", "RTX 3090 Ti", 24),
        ("rtx-4060-ti-16gb", "RTX 4060 Ti", 16),
        ("RTX 4060 Ti (16 GB)", "RTX 4060 Ti", 16),
        ("RTX 4060 Ti", "RTX 4060 Ti", 8),
        ("NVIDIA A100-SXM4-80GB", "A100", 80),
        ("NVIDIA A100 80GB PCIe", "A100", 80),
        ("NVIDIA H100 80GB HBM3", "H100", 80),
        ("Tesla T4", "T4", 16),
        ("A10G", "A10G", 24),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 48),
        ("AMD Radeon™ RX 7900 XTX", "RX 7900 XTX", 24),
        ("Apple M2 Ultra", "M2 Ultra", 64),
        ("MacBook Pro M4 Pro 48GB", "M4 Pro", 48),
        ("AMD Ryzen AI Max+ 395 64GB", "Strix Halo", 64),
        ("Mac mini M4", "M4", 16),
    ],
)
def test_a_card_as_people_and_drivers_name_it(text, name, gigabytes):
    (gpu,) = assumed_cards(text)
    assert (gpu.card.name, gpu.ram or gpu.size) == (name, gigabytes * GiB)


def test_every_row_of_the_table_can_be_named():
    for card in CARDS:
        for size in card.sizes:
            assert find_card(f"{card.name} {size}GB") == (card, size)


@pytest.mark.parametrize("text", ["12GB", "12 gb", "12G", "12GiB", "12288MiB", "12288MB", str(12 * GiB)])
def test_a_size_means_what_the_box_says(text):
    assert assumed_cards(text)[0].size == 12 * GiB


def test_several_cards():
    gpus = assumed_cards("2x RTX 3090, 8704MiB@272GB/s,6GB")
    assert [gpu.name for gpu in gpus] == ["GPU0", "GPU1", "GPU2", "GPU3"]
    assert [gpu.size for gpu in gpus] == [24 * GiB, 24 * GiB, 8704 * MiB, 6 * GiB]
    assert [gpu.bandwidth for gpu in gpus] == [936e9, 936e9, 272e9, None]
    assert assumed_cards("RTX 3090 x2") == gpus[:2]


def test_a_mac_gives_its_gpu_only_part_of_its_memory():
    assert [assumed_cards(name)[0].size for name in ("M2 24GB", "M2 Max 64GB")] == [16 * GiB, 48 * GiB]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("RTX 3095", "similar: .*RTX 3090"),
        ("RTX 4090 Laptop GPU", "give its memory and bandwidth"),
        ("RTX 3060 8GB", "known with 12 GB"),
        ("M4,RTX 3090", "name it alone"),
        ("12", "add a unit"),
        ("0GB", "above zero"),
        ("50%", "percentage"),
        ("", "not a size"),
        ("16x 3090", "1 to 15"),
        ("RTX 3090@fast", "936GB/s"),
    ],
)
def test_a_bad_card_says_what_to_write(text, words):
    with pytest.raises(ValueError, match=words):
        assumed_cards(text)


def test_predictions_match_the_published_speeds_that_they_were_not_fitted_to():
    kept_out = [row for row in comparisons() if not row.fitted]
    assert len(kept_out) >= 25
    assert median_and_worst([row.decode_error for row in kept_out])[0] < 0.08
    assert median_and_worst([row.prefill_error for row in kept_out])[0] < 0.16
    assert all(abs(row.decode_error) < 0.15 for row in comparisons() if find_card(row.card)[0].kind is GEFORCE)

import pytest

from fitserve.worker.visible_gpus import EVERY_CARD, CardView


@pytest.mark.parametrize(
    ("cards", "inherited", "expected"),
    [
        (("CUDA1", "CUDA3"), {}, {"CUDA_VISIBLE_DEVICES": "1,3"}),
        (("CUDA1",), {"CUDA_VISIBLE_DEVICES": "2, 0"}, {"CUDA_VISIBLE_DEVICES": "0"}),
        (("CUDA0",), {"CUDA_VISIBLE_DEVICES": "GPU-8f2a,MIG-77c1"}, {"CUDA_VISIBLE_DEVICES": "GPU-8f2a"}),
        (("ROCm1",), {"CUDA_VISIBLE_DEVICES": "3,2"}, {"HIP_VISIBLE_DEVICES": "2"}),
        ((), {"CUDA_VISIBLE_DEVICES": "3,2"}, {}),
    ],
)
def test_a_users_own_list_of_cards_is_narrowed(cards, inherited, expected):
    assert CardView(cards).environment(inherited) == expected


def test_cards_keep_the_names_that_they_have_with_none_hidden():
    view = CardView(("CUDA1", "CUDA3"))
    assert (view.engine_name("CUDA3"), EVERY_CARD.engine_name("CUDA3")) == ("CUDA1", "CUDA3")
    said = ["CUDA0", "CUDA1", "CUDA_Host", "Vulkan0", None]
    assert [view.usual_name(name) for name in said] == ["CUDA1", "CUDA3", *said[2:]]
    assert [EVERY_CARD.usual_name(name) for name in said] == said

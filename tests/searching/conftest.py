import pytest

from support.merging import write_family
from support.scoring import CHAT, write_data


@pytest.fixture(autouse=True)
def family(in_a_scratch_folder):
    """A base, its fine-tunes a, b and c, and some text and chats."""
    write_data()
    return write_family(**CHAT)

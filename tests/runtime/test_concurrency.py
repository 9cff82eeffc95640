import anyio
import pytest

from refold.runtime.concurrency import flushing

pytestmark = pytest.mark.anyio


async def test_flushing_goes_on_only_while_the_work_does():
    flushes, enough = [], anyio.Event()

    def flush():
        flushes.append(1)
        if len(flushes) == 3:
            enough.set()

    await flushing(enough.wait, flush, 0.001)
    count = len(flushes)
    await anyio.sleep(0.02)

    assert len(flushes) == count >= 3


async def test_a_failed_flush_cancels_the_work_and_is_raised_after_it_has_cleaned_up():
    steps = []

    async def work():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            steps.append("cleaned up")

    def flush():
        steps.append("flushed")
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="the disk is full"):
        await flushing(work, flush, 0.001)
    assert steps == ["flushed", "cleaned up"]

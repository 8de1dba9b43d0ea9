"""The shape of a training loop that ends cleanly. step() stands for the GPU work."""

import signal
import sys
import time
from types import FrameType

received: list[int] = []


def request_stop(number: int, _frame: FrameType | None) -> None:
    """Only take note: saving from here could catch the model in mid-update."""
    received.append(number)


def step() -> None:
    time.sleep(0.01)


def main() -> int:
    signal.signal(signal.SIGINT, request_stop)
    signal.signal(signal.SIGTERM, request_stop)
    print("training", flush=True)

    steps = 0
    while not received:
        step()
        steps += 1

    print(f"saved a checkpoint at step {steps}")
    return 128 + received[0]


if __name__ == "__main__":
    sys.exit(main())

from collections.abc import Generator
from contextlib import closing

from yolo_deploy import fork
from yolo_deploy.video.frame import Footage, Frame


def frames_for_this_process(footage: Footage) -> Generator[Frame, None, None]:  # SHIM-BY-HAND
    def read_and_close() -> Generator[Frame, None, None]:
        with closing(footage):
            yield from footage.frames()

    refusal = "a source cannot be read across a fork; open it in the child"
    return fork.in_this_process(read_and_close(), refusal)

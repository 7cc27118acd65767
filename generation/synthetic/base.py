"""Define the interface of a synthetic scene. The world is in meters, with y down."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from real4d_hf.core.arrays import F32, F64, U8, Size


@dataclass(frozen=True)
class SyntheticScene(ABC):
    seed: int = 0  # This varies the textures and the motion, and in some scenes the layout.

    @staticmethod
    @abstractmethod
    def build_rig(rows: int, columns: int, size: Size) -> tuple[F64, F64]:
        """Return the shared (3, 3) intrinsics and the (`rows` * `columns`, 4, 4) c2w poses."""

    @abstractmethod
    def render_view(self, intrinsics: F64, c2w: F64, size: Size, time: float) -> tuple[U8, F32]:
        """Return an antialiased (H, W, 3) image, and the (H, W) z-depth at pixel centers.

        The depth of the sky is infinite.
        """

    @abstractmethod
    def advect_points(
        self, points: F64, time: float, target_time: float, margin: float = 1e-3
    ) -> F64:
        """Return the (..., 3) `points` at `target_time`.

        A point within `margin` meters of a moving object at `time` follows that object.
        """

    def apply_sensor_model(self, image: U8, camera: int, index: int) -> U8:
        """Return the (H, W, 3) `image` as `camera` records it at the frame `index`."""
        return image

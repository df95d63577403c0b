"""What a panel needs of the widget that contains it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ..session import Session


class Controller(Protocol):
    """The session, and the one path from a control to it."""

    session: Session

    def get_sam_options(self) -> dict[str, Any]:
        """Return the options in the SAM tab."""

    def create_button(self, label: str, action: Callable[[], str | None]) -> Any:
        """Create a button that runs ``action``."""

    def bind_action(self, control: Any, action: Callable[[Any], str | None]) -> Any:
        """Run ``action`` on each value that the user gives ``control``."""

    def sync_controls(self, update: Callable[[], None]) -> None:
        """Change controls without triggering their actions."""

    def download_file(self, filename: str, content: bytes) -> None:
        """Have the browser save ``content``."""

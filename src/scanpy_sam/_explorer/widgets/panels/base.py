"""What every tab shares."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import ipywidgets as w

from ..parts import create_list, create_row

if TYPE_CHECKING:
    from ..controller import Controller

NO_OPTION = ("none", None)


class Panel(w.VBox):
    """A tab. ``reload_options`` follows a change of the data, and ``update`` follows every action."""

    title = ""

    def __init__(self, explorer: Controller) -> None:
        super().__init__()
        self.explorer, self.session = explorer, explorer.session
        self.create_button, self.bind_action = explorer.create_button, explorer.bind_action
        self.children = [
            child if isinstance(child, w.Box | w.Select | w.HTML) else create_row(child)
            for child in self.build_controls()
        ]

    def build_controls(self) -> list[w.Widget]:
        """Make the controls."""
        raise NotImplementedError

    def reload_options(self) -> None:
        """Offer the choices that the data now allow."""

    def update(self) -> None:
        """Show the session's state."""

    def create_gene_list(self, name: str, rows: int, on_select: Callable[[str], None] | None = None) -> w.Select:
        """A list that colours the cells by the gene that is picked."""

        def show_gene(gene: str | None) -> None:
            if gene is not None:
                self.session.show(color=gene, is_gene=True)
                if on_select:
                    on_select(gene)

        return self.bind_action(create_list(name, rows), show_gene)

    def create_export_button(self, table: Literal["markers", "gene_weights", "lineage_genes"]) -> w.Button:
        """A button that downloads a whole table as CSV."""
        return self.create_button(
            f"Export {table.replace('_', ' ')}",
            lambda: self.explorer.download_file(f"{table}.csv", self.session.export_table(table)),
        )

    def take_overwrite(self) -> bool:
        """Return whether the panel's Overwrite box is ticked, and clear it: it permits one attempt."""
        is_ticked, self.overwrite.value = self.overwrite.value, False
        return bool(is_ticked)

    @property
    def gene(self) -> str | None:
        """The gene that colours the cells."""
        return self.session.display.color if self.session.display.is_gene else None

"""A table's column names and its constraints: from names to positions."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch

from art_geometry.adapter.arrays import blocks
from art_geometry.adapter.network import Network
from art_geometry.geometry.constrained import STEP_TOLERANCE, Rules
from art_geometry.geometry.constraints import Constraints


def is_named(value: Any) -> bool:
    """Whether `value` goes by column name, not by position."""
    return isinstance(value, Mapping) or (isinstance(value, pd.Series) and value.index.inferred_type == "string")


def lists_names(value: Any) -> bool:
    return not is_named(value) and pd.api.types.is_list_like(value) and pd.api.types.infer_dtype(value) == "string"


def check_constraints(constraints: Any) -> None:
    if not isinstance(constraints, Constraints | None):
        raise TypeError(f"constraints must be an art_geometry.Constraints, not a {type(constraints).__name__}.")


@dataclass(frozen=True)
class Schema:
    """`names` is None unless the inputs came as a DataFrame."""

    names: tuple[str, ...] | None = None
    constraints: Constraints | None = None

    @classmethod
    def of(cls, x: Any, constraints: Constraints | None = None) -> Schema:
        """From the inputs as the user gave them."""
        check_constraints(constraints)
        names = tuple(map(str, x.columns)) if isinstance(x, pd.DataFrame) else None
        if names is not None and len(set(names)) < len(names):
            raise ValueError(f"x has two columns named {max(names, key=names.count)!r}.")
        return cls(names, None if constraints == Constraints() else constraints)

    def by_position(self, value: Any, name: str, missing: Any = 0) -> Any:
        """One entry per column, if `value` goes by name. Columns that it leaves out get `missing`, unless None."""
        if isinstance(value, pd.DataFrame) and self.names is not None:
            return np.transpose(self.by_position(dict(value.rename(columns=str).items()), name, np.zeros(len(value))))
        if not is_named(value) or (self.names is None and isinstance(value, pd.Series)):
            return value
        given = {position: entry for key, entry in value.items() for position in self._positions(str(key), name)}
        names = self.names or ()
        if missing is None and (absent := [column for at, column in enumerate(names) if at not in given]):
            raise ValueError(f"{name} lacks the column {absent[0]!r}. Name them all, or list those that may change.")
        return [given.get(position, missing) for position in range(len(names))]

    def mask(self, mask: Any) -> Any:
        """A mask may also be a list of the columns that can change."""
        if lists_names(mask):
            return self.by_position(dict.fromkeys(mask, 1), "mask")
        return self.by_position(mask, "mask", missing=None)

    def rules(self, network: Network) -> Rules | None:
        given, shape = self.constraints, network.sample.shape[1:]
        if given is None:
            return None
        if len(shape) > 1 and given != Constraints(grid=given.grid):
            raise ValueError(f"Constraints on columns are for tables, and each input has shape {tuple(shape)}.")

        def flags(columns: Sequence[Any], name: str) -> torch.Tensor:
            chosen = np.zeros(shape, bool)
            chosen[[at for column in columns for at in self._positions(column, name, shape[0])]] = True
            return torch.from_numpy(chosen).to(network.device)

        up_only, down_only = flags(given.increasing, "increasing"), flags(given.decreasing, "decreasing")
        if (up_only & down_only).any():
            both = self.name(int((up_only & down_only).nonzero()[0]))
            raise ValueError(f"{both} is both increasing and decreasing. To fix it in place, give it an eps of 0.")
        groups = self._groups(shape[0])
        whole = flags([*given.integer, *(at for group in groups for at in group)], "integer")
        step = torch.where(whole, 1, network.tensor(given.grid or 0))
        return Rules(~down_only, ~up_only, step, tuple(network.labels(np.array(group)) for group in groups))

    def check(self, network: Network, x: np.ndarray) -> None:
        """Refuses inputs that break the constraints themselves."""
        rules = self.rules(network)
        if rules is None:
            return
        # A grid counts from the bottom of the input's range, and whole numbers from zero.
        low = 0 if network.box is None else network.box[0].nan_to_num(neginf=0) * (rules.step != 1)
        for block in map(network.tensor, blocks(x)):
            steps = (block - low) / rules.step
            off = (rules.step > 0) & ((steps - steps.round()).abs() > STEP_TOLERANCE)
            if off.any():
                where = self.name(int(off.nonzero()[0, 1])) if x.ndim == 2 else "x"
                step = float(rules.step.expand_as(block)[off][0])
                raise ValueError(f"{where} holds {float(block[off][0]):g}, but constraints allow steps of {step:g}.")
            for group in rules.groups:
                if (block[:, group].sum(1) != 1).any() or ((block[:, group] != 0) & (block[:, group] != 1)).any():
                    raise ValueError(
                        f"The one-hot group of {self.name(int(group[0]))} needs exactly one 1 in each row. List all "
                        "of its columns, and encode it with no column dropped."
                    )

    def _groups(self, width: int) -> list[list[int]]:
        groups = []
        for group in self.constraints.one_hot if self.constraints else ():
            columns = [group] if isinstance(group, str | Integral) else group
            groups.append([at for column in columns for at in self._positions(column, "one_hot", width)])
            if len(groups[-1]) < 2:
                raise ValueError(f"Each entry of one_hot is a list of two or more columns, or a prefix; got {group!r}.")
        members = [at for group in groups for at in group]
        if len(set(members)) < len(members):
            raise ValueError(f"one_hot lists {self.name(max(members, key=members.count))} twice.")
        return groups

    def _positions(self, column: Any, name: str, width: int = 0) -> list[int]:
        """A column's position, or those of a category that one_hot gives by its prefix."""
        if not isinstance(column, str):
            if isinstance(column, bool) or not isinstance(column, Integral) or not 0 <= int(column) < width:
                raise ValueError(f"{name} takes column names, or positions from 0 to {width - 1}; got {column!r}.")
            return [int(column)]
        if self.names is None:
            raise ValueError(f"{name} names the column {column!r}, but x has no column names. Pass x as a DataFrame.")
        if column in self.names:
            return [self.names.index(column)]
        prefixes = [group for group in self.constraints.one_hot if isinstance(group, str)] if self.constraints else []
        if column in prefixes and (found := [at for at, c in enumerate(self.names) if c.startswith(f"{column}_")]):
            return found
        close = difflib.get_close_matches(column, self.names, 1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"{name} names {column!r}, which is not a column of x.{hint}")

    def name(self, position: int) -> str:
        return f"column {position if self.names is None else repr(self.names[position])}"


NO_SCHEMA = Schema()

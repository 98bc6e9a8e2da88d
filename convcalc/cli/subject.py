"""One source, read with many settings: what `solve` and `compare` vary."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convcalc.cli.targets import Target
from convcalc.diagnostics import SpecError, UsageError
from convcalc.importers.formats import runs_code
from convcalc.solver.variants import ARGUMENT, changed
from convcalc.sources import Changes
from convcalc.spec.network import Network
from convcalc.spec.overrides import changes_a_layer


class NotASpec(Exception):
    """A file in a folder is something else."""


class Subject:
    def __init__(self, target: Target, changes: Changes) -> None:
        self.target, self.changes = target, changes
        self.is_code = not target.found and runs_code(target.name)
        self._start: Network | None = None
        """What variants are made from, without reading the source again."""
        self._failure: SpecError | UsageError | None = None
        try:
            self._start = self._read(changes)
        except (SpecError, UsageError) as error:  # it may lack just what is varied
            self._failure = error

    @property
    def network(self) -> Network:
        """As it was given or, if that gives none, its first variant."""
        if self._start is None:
            raise self._failure or NotASpec
        return self._start

    def argument_key(self, key: str) -> str | None:
        """The key under which a variant gives a constructor's argument, if `key` can be one."""
        name = key.removeprefix(ARGUMENT)
        is_argument = self.is_code and name.isidentifier() and key not in ("input", "dtype")
        return ARGUMENT + name if is_argument else None

    def variant(self, settings: Mapping[str, Any]) -> Network:
        """Every call must give the same keys, as each replaces the values of the one before."""
        args = {
            key.removeprefix(ARGUMENT): value
            for key, value in settings.items()
            if self.is_code and key.startswith(ARGUMENT)
        }
        if not settings or (self._start is None and self.target.name == "-"):
            return self.network
        if self._start and (self._start.document.in_code or not args):
            return changed(self._start, settings)
        rest = [pair for pair in settings.items() if not (args and pair[0].startswith(ARGUMENT))]
        network = self._read(
            replace(
                self.changes,
                settings=[*self.changes.settings, *rest],
                args={**self.changes.args, **args},
            )
        )
        self._start = self._start or network
        return network

    def before_resizing(self, settings: Mapping[str, Any]) -> Network:
        """A network with the input that these settings give. Few of them can change that."""
        keeps_input = self.is_code or all(map(changes_a_layer, settings))
        return self.network if self._start and keeps_input else self.variant(settings)

    def _read(self, changes: Changes) -> Network:
        network = self.target.read(changes, bundled=True)
        if network is None:
            raise NotASpec
        return network

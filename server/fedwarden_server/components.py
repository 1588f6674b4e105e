"""Creates the detectors, aggregation rules and server optimizers that the settings name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedwarden_common.errors import ConfigurationError, suggest_choice
from fedwarden_server.aggregation.aggregator import Aggregator, run_aggregator
from fedwarden_server.aggregation.cohort import AggregationRule
from fedwarden_server.aggregation.registry import RULES, SERVER_OPTIMIZERS
from fedwarden_server.aggregation.server_optimizer import NamedOptimizer, ServerOptimizer
from fedwarden_server.detection import base, plugin
from fedwarden_server.detection.registry import DETECTORS
from fedwarden_server.plugins import Plugin, create_plugin, get_table_name, load_plugin_class
from fedwarden_server.settings.schema import Settings

type OptionValues = dict[str, Any]  # JSON


class ComponentFactory:
    """Creates built-in components and plug-ins, whose files are relative to `root`.

    The constructor and every method raise `FedwardenError` for an invalid name, table or plug-in.
    """

    def __init__(self, settings: Settings, root: Path) -> None:
        self._settings, self._root = settings, root
        builtin_names = {*DETECTORS, *RULES, *SERVER_OPTIMIZERS, "none"}
        tables = {get_table_name(name) for name in settings.component_names} - builtin_names
        for table in sorted(settings.plugins.keys() - tables):
            advice = suggest_choice(table, tables) if tables else "Remove the table."
            raise ConfigurationError(f"[plugins.{table}] belongs to no plug-in in use. {advice}")

    def create_detector(self, name: str, context: base.DetectorContext) -> base.BaseDetector:
        """Returns the detector `name` for a run with `context`."""
        if name in DETECTORS:
            return DETECTORS[name](self._settings, context)
        builtin_names = [*DETECTORS, "none"] if name != "none" else DETECTORS
        detector_class: type[plugin.Detector] = load_plugin_class(
            plugin.Detector, name, self._root, builtin_names
        )
        return create_plugin(detector_class, name, self._get_table(name), self._settings, context)

    def resolve_rule_options(self) -> OptionValues | None:
        """Returns the configured rule's options with their defaults, or None if it is built in."""
        name = self._settings.defence.rule
        if name in RULES:
            return None
        return _dump_options(self._create_aggregator(name, self._get_table(name)))

    def create_rule(
        self, name: str, tolerate: float, options: Mapping[str, Any] | None
    ) -> AggregationRule:
        """Returns the rule `name`, with `tolerate` if it is built in, and else with `options`."""
        if name in RULES:
            return RULES[name](tolerate)
        # A new instance for each step, so that no attribute can carry state past a rollback.
        return lambda cohort: run_aggregator(
            name, self._create_aggregator(name, options or {}), cohort
        )

    def resolve_optimizer_options(self) -> OptionValues | None:
        """Returns the configured optimizer's options with their defaults, or None without one."""
        values = self._settings.server_optimizer.model_dump(exclude_none=True)
        if (name := values.pop("name")) != "none":
            return _dump_options(
                self.create_optimizer(name, values | self._get_table(name)).optimizer
            )
        if values:
            raise ConfigurationError(
                f"server_optimizer.{next(iter(values))} has no effect while server_optimizer.name "
                f"is none. Remove it, or name one of {', '.join(SERVER_OPTIMIZERS)}."
            )
        return None

    def create_optimizer(self, name: str, options: Mapping[str, Any]) -> NamedOptimizer:
        """Returns the server optimizer `name` with `options`."""
        optimizer_class = SERVER_OPTIMIZERS.get(name) or load_plugin_class(
            ServerOptimizer, name, self._root, [*SERVER_OPTIMIZERS, "none"]
        )
        return NamedOptimizer(name, create_plugin(optimizer_class, name, options))

    def _create_aggregator(self, name: str, options: Mapping[str, Any]) -> Aggregator:
        rule_class: type[Aggregator] = load_plugin_class(Aggregator, name, self._root, RULES)
        return create_plugin(rule_class, name, options)

    def _get_table(self, name: str) -> OptionValues:
        return self._settings.plugins.get(get_table_name(name), {})


def _dump_options(component: Plugin) -> OptionValues:
    values: OptionValues = component.options.model_dump(mode="json", by_alias=True, round_trip=True)
    return values

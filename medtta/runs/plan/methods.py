"""A config's methods, looked up in the registry."""

from pydantic import BaseModel

from medtta.adapter.registry import method_class
from medtta.config.study import Config, MethodSpec


def parsed_settings(config: Config, method: MethodSpec) -> BaseModel:
    return method_class(method.name).parse_settings(config.settings_of(method), method.label)


def wanted_parts(config: Config, method: MethodSpec) -> frozenset[str]:
    settings = parsed_settings(config, method)
    return method_class(method.name).wanted_calibration(settings)

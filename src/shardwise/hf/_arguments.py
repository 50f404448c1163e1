"""Parsing `fsdp` and `fsdp_config` when `TrainingArguments` are constructed."""

import copy
import functools
import os
from typing import Any

from shardwise.hf import _keys, _sources
from shardwise.hf._keys import ParsedKey
from shardwise.hf._loading import SWITCH

_GIVEN = "_shardwise_fsdp"
"""The attribute with both arguments as the user gave them. Trainer pickles it: keep it plain."""


def said_in(arguments: Any) -> list[ParsedKey]:
    given = getattr(arguments, _GIVEN, None)
    return _sources.of_arguments(*given or (arguments.fsdp, _sources.loaded(arguments.fsdp_config)))


def around_process(stock: Any) -> Any:
    """Parse the keys before transformers does: it refuses some spellings, and drops typos."""

    @functools.wraps(stock)
    def process(self: Any) -> Any:
        config = _sources.loaded(self.fsdp_config)
        if not (self.fsdp or config) or True in (config.get("xla"), config.get("fsdp_xla")):
            return stock(self)
        found = _keys.agreed(_sources.of_arguments(self.fsdp, config))
        options, written = copy.deepcopy((self.fsdp, config))
        setattr(self, _GIVEN, (options, written))
        loads_later = str(found["unread"].facts["unread"]) if "unread" in found else None
        loads_later = loads_later or os.environ.get(SWITCH, "false")
        try:
            self.fsdp_config = config
            return stock(self)
        except (ValueError, TypeError, AttributeError):
            self.fsdp, self.fsdp_config = True, {}
            stock(self)
            # The stock Trainer makes its plugin from this, and must not run without the settings.
            return {"these settings need shardwise.hf.Trainer": True}
        finally:
            os.environ[SWITCH] = loads_later
            # A copy is made from these two, as when TRL is given plain arguments.
            self.fsdp_config = {**self.fsdp_config, **written}
            if options and isinstance(options, (str, list)):
                self.fsdp = options

    return process

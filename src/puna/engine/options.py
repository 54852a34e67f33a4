from puna.options.generation import Options, parse_options
from puna.validation import Count, check_ids, check_length, checked

__all__ = ["Count", "Options", "check_ids", "check_length", "checked", "parse_options"]

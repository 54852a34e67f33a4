"""Go's text/template language, as far as Ollama's models use it.

Nothing here limits time or memory: templates are rendered in the same child process as Jinja ones.
"""

from puna.gotemplate.conversation import Template
from puna.gotemplate.syntax import TemplateError, parse

MARK = "{{/* Go template */}}"  # how a chat template's source begins if it is in this language

__all__ = ["MARK", "Template", "TemplateError", "parse"]

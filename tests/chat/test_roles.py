"""Roles beyond the standard five."""

import pytest
from chat.test_template import END, TURNS, render, said

from puna import gotemplate
from puna.errors import RequestError


def jinja(condition):
    return "{% for m in messages %}{% if " + condition + " %}known {{ m.role }}{% endif %}{% endfor %}"


def go(condition):
    return gotemplate.MARK + "{{ range .Messages }}{{ if " + condition + " }}known {{ .Role }}{{ end }}{{ end }}"


@pytest.mark.parametrize(
    ("source", "role"),
    [
        (jinja("m.role == 'control'"), "control"),
        (jinja('m["role"]=="tool_results"'), "tool_results"),
        (jinja("m.get('role') in ['tool',\n  'ipython']"), "ipython"),
        (jinja("m.role | lower in ('chatbot', 'assistant')"), "chatbot"),
        (jinja("'observation' == m['role']"), "observation"),
        (jinja("messages | selectattr('role', 'equalto', 'root') | list"), "root"),
        (jinja("m.role.startswith('document')"), "document 7"),
        (jinja("m.role[:8] == 'document'"), "document"),
        (go('eq .Role "control"'), "control"),
        (go('eq .Role "tool" "function"'), "function"),
        (go('eq "tool_response" .Role'), "tool_response"),
        (go('and (ge (len .Role) 8) (eq (slice .Role 0 8) "document")'), "document Lamps, vol. 2"),
    ],
)
def test_a_role_that_the_template_knows_reaches_it(source, role):
    assert render(source, said("Hi", role=role)).text == f"known {role}"


@pytest.mark.parametrize("role", ["end", "control 2", "name", "", 5, None, ["user"], "document" * 200])
def test_any_other_role_is_refused_with_the_known_ones(role):
    source = jinja("m.role == 'control' and 'name' in m or m.role.startswith('document')") + TURNS
    with pytest.raises(RequestError, match=r"tool, control, document$"):
        render(source, said("Hi", role=role))


@pytest.mark.parametrize("role", ["function", "ipython", "observation", "environment"])
def test_another_name_for_a_result_is_a_tools_unless_the_template_writes_any_role(role):
    assert render(jinja("m.role == 'tool'"), said("Hi", role=role)).text == "known tool"
    assert render(TURNS, said("Hi", role=role)).text.startswith(f"<|{role}|>Hi")


@pytest.mark.parametrize("rest", ["<|end|>", " end", " end|><|user", " STOP", " [INST]", " <think>"])
def test_what_follows_a_known_beginning_spells_no_token(rest):
    source = (
        "{% for m in messages if m.role.startswith('document') %}{{ m.role }}<|{{ m.role[9:] }}|><|end|>{% endfor %}"
    )
    prompt = render(source, said("Hi", role="document" + rest))
    assert prompt.tokens == [*f"document{rest}<|{rest[1:]}|>".encode(), END]

"""The kinds of tool in /v1/responses. The model sees each as a plain function."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from fitserve.api import limits
from fitserve.api.dialects.common import ToolMode, keep_allowed_tools
from fitserve.api.dialects.openai.responses_wire import ChosenTool, ResponseRequest, ResponseTool
from fitserve.api.errors import ApiError
from fitserve.api.params import JsonObject
from fitserve.chat import FREE_TEXT, NamedTool, Tool, lark_for_regex

TOOL_SEARCH = "tool_search"
# The types of tool that a client runs, and the fields of each that a response repeats.
ECHOED_FIELDS = {
    "function": ("name", "description", "parameters", "strict"),
    "custom": ("name", "description", "format"),
    "namespace": ("name", "description"),
    TOOL_SEARCH: ("description", "parameters", "execution"),
}


class DeclaredTool(NamedTuple):
    tool: ResponseTool  # as the client sent it
    namespace: str | None
    function: Tool  # as the model sees it


class ToolSet:
    """The tools of one request: those in `tools`, and those that a search in its history found."""

    def __init__(self, body: ResponseRequest) -> None:
        self._sent = body.tools or []
        self._tool_choice = body.tool_choice or "auto"
        self.server_tool_types = {tool.type for tool in self._sent if not _is_client_tool(tool)}

        self._tools = list(flatten_tools(self._sent))
        if any(declared.tool.type == TOOL_SEARCH for declared in self._tools):
            self._tools = [declared for declared in self._tools if not declared.tool.defer_loading]
        self._by_name = {declared.function.name: declared for declared in self._tools}
        if not isinstance(body.input, str):
            for item in body.input:
                self._add_found_tools(item.tools or ())
        if len(self._tools) > limits.TOOLS:
            message = f"With those in namespaces, there are over {limits.TOOLS:,} tools. Send fewer."
            raise ApiError(message, param="tools")

    def find(self, name: str) -> DeclaredTool | None:
        """Find a tool by its full name, or by its bare name if that is unique, since models drop the namespace."""
        if name in self._by_name:
            return self._by_name[name]
        matches = [declared for declared in self._tools if declared.tool.name == name]
        return matches[0] if len(matches) == 1 else None

    def tools_and_mode(self) -> tuple[list[Tool], ToolMode]:
        """The functions that the model is offered, and whether it must call one."""
        functions = [declared.function for declared in self._tools]
        choice = self._tool_choice
        if not isinstance(choice, ChosenTool):
            return functions, choice
        if choice.type == "allowed_tools":
            allowed = {name for chosen in choice.tools or () for name in self._function_names(chosen)}
            return keep_allowed_tools(functions, allowed), choice.mode or "auto"
        names = self._function_names(choice)
        if choice.type not in ECHOED_FIELDS or len(names) != 1:
            message = f"`tool_choice` asks for a `{choice.type}`. Name one function or custom tool, which you can run."
            raise ApiError(message, param="tool_choice")
        return functions, NamedTool(names[0])

    def echo(self) -> list[JsonObject]:
        """The `tools` of the response."""
        return _echo(self._sent)

    def _add_found_tools(self, tools: Sequence[ResponseTool]) -> None:
        """They can be called, but only the search's result describes them."""
        for found in flatten_tools(tools):
            if found.function.name not in self._by_name:
                self._tools.append(found._replace(function=replace(found.function, listed=False)))
                self._by_name[found.function.name] = found

    def _function_names(self, chosen: ChosenTool) -> list[str]:
        if chosen.type == "namespace":
            return [declared.function.name for declared in self._tools if declared.namespace == chosen.name]
        if chosen.type == TOOL_SEARCH:
            return [TOOL_SEARCH] if TOOL_SEARCH in self._by_name else []
        if not chosen.name:
            return []
        name = full_name(chosen.namespace, chosen.name)
        found = self.find(name)
        return [found.function.name if found else name]


def full_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. OpenAI allows no dot in a name, so this cannot clash with another."""
    return f"{namespace}.{name}" if namespace else name


def flatten_tools(tools: Sequence[ResponseTool], namespace: ResponseTool | None = None) -> Iterator[DeclaredTool]:
    """Each tool that the client runs, with those inside namespaces."""
    namespace_name = namespace.name if namespace else None
    for index, tool in enumerate(filter(_is_client_tool, tools)):
        name = TOOL_SEARCH if tool.type == TOOL_SEARCH else tool.name
        if not name:
            raise ApiError(f"A `{tool.type}` tool needs `name`, beside its `type`.", param="tools")
        if tool.type not in ECHOED_FIELDS or (namespace and tool.type == "namespace"):
            raise ApiError(f"The tool {name!r} cannot be a `{tool.type}`. Use `function` or `custom`.", param="tools")
        if tool.type == "namespace":
            yield from flatten_tools(tool.tools, tool)
            continue

        descriptions = [tool.description]
        if namespace and index == 0:  # the namespace is described once, with its first tool
            descriptions.insert(0, namespace.description)
        description = "\n\n".join(text for text in descriptions if text)
        function = Tool(full_name(namespace_name, name), description, dict(tool.parameters or {}), bool(tool.strict))
        if tool.type == "custom":
            function = _with_free_text_input(function, tool)
        yield DeclaredTool(tool, namespace_name, function)


def _is_client_tool(tool: ResponseTool) -> bool:
    """False for a tool that only OpenAI runs. Those have no name, so an unknown type with a name is a mistake."""
    if tool.type == TOOL_SEARCH:
        return tool.execution == "client"
    return tool.type in ECHOED_FIELDS or bool(tool.name)


def _with_free_text_input(function: Tool, tool: ResponseTool) -> Tool:
    """A custom tool is a function with one string, which its grammar constrains."""
    description = "The tool's whole input, as plain text."
    lark = None
    if tool.format and tool.format.type == "grammar":
        syntax, definition = tool.format.syntax, tool.format.definition
        if not syntax or definition is None:
            raise ApiError(f"The grammar of the tool {tool.name!r} needs `syntax` and `definition`.", param="tools")
        lark = definition if syntax == "lark" else lark_for_regex(definition)
        description += f" It must match this {syntax} grammar:\n{definition}"
    text_schema = {"type": "string", "description": description}
    parameters = {"type": "object", "properties": {FREE_TEXT: text_schema}, "required": [FREE_TEXT]}
    return replace(function, parameters=parameters, strict=True, lark=lark)


def _echo(tools: Sequence[ResponseTool]) -> list[JsonObject]:
    echoed = []
    for tool in filter(_is_client_tool, tools):
        fields = {name: getattr(tool, name) for name in ("type", *ECHOED_FIELDS[tool.type])}
        if tool.type != "function":
            fields = {name: value for name, value in fields.items() if value is not None}
        if tool.type == "namespace":
            fields |= {"description": tool.description or "", "tools": _echo(tool.tools)}
        echoed.append(fields)
    return echoed

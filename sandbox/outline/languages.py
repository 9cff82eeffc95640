"""The languages that can be parsed.

To add one, add a row to GRAMMARS and its package to pyproject.toml. Its tree-sitter query captures
each definition as @function or @class, with a @name. A called name is a @call, and a base class or
interface is a @base. If a method or base is written outside its type, @owner names the type. A
@scope is not a definition, but its @name qualifies the definitions inside it.
"""

import os
from typing import NamedTuple


class Grammar(NamedTuple):
    suffixes: str
    loader: str  # module:function
    query: str


_PYTHON = """
(function_definition name: (_) @name) @function
(class_definition name: (_) @name) @class
(class_definition superclasses: (argument_list [(identifier) (attribute) (subscript)] @base))
(call function: [(identifier) @call (attribute attribute: (_) @call)])
"""
_ECMASCRIPT = """
(function_declaration name: (_) @name) @function
(generator_function_declaration name: (_) @name) @function
(method_definition name: (_) @name) @function
(variable_declarator name: (identifier) @name
  value: [(arrow_function) (function_expression)]) @function
(pair key: (property_identifier) @name value: [(arrow_function) (function_expression)]) @function
(assignment_expression left: (member_expression property: (_) @name)
  right: [(arrow_function) (function_expression)]) @function
(class_declaration name: (_) @name) @class
(class name: (_) @name) @class
(call_expression function: [(identifier) @call (member_expression property: (_) @call)])
(new_expression constructor: [(identifier) @call (member_expression property: (_) @call)])
"""
_JSX = """
(jsx_opening_element name: (identifier) @call)
(jsx_self_closing_element name: (identifier) @call)
"""
_JAVASCRIPT = f"""{_ECMASCRIPT}{_JSX}
(field_definition property: (_) @name value: (arrow_function)) @function
(class_heritage [(identifier) (member_expression)] @base)
"""
_TYPESCRIPT = f"""{_ECMASCRIPT}
(public_field_definition name: (_) @name value: (arrow_function)) @function
(function_signature name: (_) @name) @function
(abstract_class_declaration name: (_) @name) @class
(interface_declaration name: (_) @name) @class
(enum_declaration name: (_) @name) @class
(type_alias_declaration name: (_) @name) @class
(extends_clause value: (_) @base)
(implements_clause (_) @base)
(extends_type_clause type: (_) @base)
"""
_GO = """
(function_declaration name: (_) @name) @function
(method_declaration receiver: (parameter_list (parameter_declaration type: (_) @owner))
  name: (_) @name) @function
(type_spec name: (_) @name) @class
(field_declaration !name type: (_) @base)
(interface_type (type_elem . [(type_identifier) (qualified_type)] @base .))
(call_expression function: [(identifier) @call (selector_expression field: (_) @call)])
"""
_RUST = """
(function_item name: (_) @name) @function
(function_signature_item name: (_) @name) @function
(macro_definition name: (_) @name) @function
(struct_item name: (_) @name) @class
(enum_item name: (_) @name) @class
(trait_item name: (_) @name) @class
(type_item name: (_) @name) @class
(impl_item type: (_) @name) @scope
(impl_item trait: (_) @base type: (_) @owner)
(trait_item bounds: (trait_bounds (_) @base))
(call_expression function: [(identifier) @call (field_expression field: (_) @call)
  (scoped_identifier name: (_) @call)])
(generic_function function: [(identifier) @call (field_expression field: (_) @call)
  (scoped_identifier name: (_) @call)])
(macro_invocation macro: (identifier) @call)
"""
_JAVA = """
(method_declaration name: (_) @name) @function
(constructor_declaration name: (_) @name) @function
(class_declaration name: (_) @name) @class
(interface_declaration name: (_) @name) @class
(enum_declaration name: (_) @name) @class
(record_declaration name: (_) @name) @class
(superclass (_) @base)
(super_interfaces (type_list (_) @base))
(extends_interfaces (type_list (_) @base))
(method_invocation name: (_) @call)
(object_creation_expression type: (_) @call)
"""
_C = """
(function_definition declarator: [
  (function_declarator declarator: (_) @name)
  (_ (function_declarator declarator: (_) @name))
  (_ (_ (function_declarator declarator: (_) @name)))]) @function
(preproc_function_def name: (_) @name) @function
(struct_specifier name: (_) @name body: (_)) @class
(enum_specifier name: (_) @name body: (_)) @class
(type_definition type: (_ !name body: (_)) declarator: (type_identifier) @name) @class
(call_expression function: [(identifier) @call (field_expression field: (_) @call)])
"""
_CPP = f"""{_C}
(class_specifier name: (_) @name body: (_)) @class
(base_class_clause [(type_identifier) (qualified_identifier) (template_type)] @base)
(call_expression function: [(qualified_identifier) (template_function)] @call)
(new_expression type: (_) @call)
"""
_SHELL = """
(function_definition name: (_) @name) @function
(command_name (word) @call)
"""

GRAMMARS = (
    Grammar(".py .pyi", "tree_sitter_python:language", _PYTHON),
    Grammar(".js .jsx .mjs .cjs", "tree_sitter_javascript:language", _JAVASCRIPT),
    Grammar(".ts .mts .cts", "tree_sitter_typescript:language_typescript", _TYPESCRIPT),
    Grammar(".tsx", "tree_sitter_typescript:language_tsx", _TYPESCRIPT + _JSX),
    Grammar(".go", "tree_sitter_go:language", _GO),
    Grammar(".rs", "tree_sitter_rust:language", _RUST),
    Grammar(".java", "tree_sitter_java:language", _JAVA),
    Grammar(".c", "tree_sitter_c:language", _C),
    Grammar(".cc .cpp .cxx .h .hh .hpp", "tree_sitter_cpp:language", _CPP),
    Grammar(".sh .bash", "tree_sitter_bash:language", _SHELL),
)
BY_SUFFIX = {suffix: grammar for grammar in GRAMMARS for suffix in grammar.suffixes.split()}


def suffix_of(path: str) -> str:
    """Return a path's suffix, or "" if no grammar has that suffix."""
    suffix = os.path.splitext(path)[1].lower()
    return suffix if suffix in BY_SUFFIX else ""

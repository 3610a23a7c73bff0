"""Writes the grammar of a constrained answer."""

import json

from llguidance import gbnf_to_lark, regex_to_lark

from llm.frontend.grammar import schemas
from llm.frontend.grammar.schema_tree import Json, UnenforceableError, rewrite
from llm.frontend.grammar.schemas import Precision
from llm.frontend.grammar.string_formats import without_unknown_format
from llm.frontend.request import Constraint

# Translating GBNF to Lark takes time quadratic in the number of rules, and holds the GIL.
MAX_GBNF_RULES = 512


def precisions(constraint: Constraint | None) -> tuple[Precision, ...]:
    """Returns the precisions at which to try the answer's grammar, best first."""
    if constraint and constraint.kind == "json" and not constraint.is_strict:
        return ("exact", "close", "coarse")
    return ("exact",)


def answer_grammar(constraint: Constraint, precision: Precision) -> Json:
    value = constraint.value
    match constraint.kind:
        case "json":
            if not constraint.is_strict:
                value = rewrite(value, without_unknown_format)
            if precision == "exact":
                return {"json_schema": schemas.strict(value)}
            return {"json_schema": schemas.approximate(value, is_coarse=precision == "coarse")}
        case "regex":
            return {"lark_grammar": f"start: /{regex_to_lark(value, use_ascii='d')}/"}
        case "choice":
            choices = (json.dumps(choice, ensure_ascii=False) for choice in value)
            return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(choices)}"}
        case "grammar":
            if value.count("::=") > MAX_GBNF_RULES:
                raise UnenforceableError(f"GBNF may have {MAX_GBNF_RULES} rules; use Lark")
            try:
                return {"lark_grammar": gbnf_to_lark.any_to_lark(value.removeprefix("\ufeff"))}
            except Exception as error:  # Its parser raises plain exceptions.
                raise UnenforceableError(str(error)) from error

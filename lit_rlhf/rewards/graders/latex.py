"""Rewrites an answer without what only changes its looks."""

import re
from collections.abc import Callable
from fractions import Fraction

from lit_rlhf.rewards.graders.answers import closing_brace

_UNICODE = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "√": r"\sqrt "}
    | {"≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup ", "∈": r"\in ", "∅": r"\emptyset "}
    | {"²": "^2", "³": "^3", "½": r"\frac12", "¼": r"\frac14", "¾": r"\frac34", "，": ",", "θ": r"\theta "}
    | dict.fromkeys("$€£¥~\n\t\xa0", " ")
)
_COUNTING = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_TEXT = r"\\(?:text|mbox|mathrm|textrm|textnormal|operatorname)"
_DEGREES = r"\^ ?(?:\{ ?\\circ ?\}|\\circ|\\text\{o\})|°|\\(?:text)?degree\b"
_ORDINAL = r"(?:st|nd|rd|th)"
_UNIT_NAME = r"cm|mm|km|kg|mg|ml|ft|in|yd|mi|lbs?|oz|mph|sq|hrs?|min|sec|deg|rad|per|of|the|to|[a-z]{4,}"
# Words that change a number's meaning, so that they are no unit.
_MEANINGFUL = r"(?i:or|and|not|more|less|if|for|mod|hundred|thousand|[mb]illion|sqrt|infinity|[ap]\.?m|[ei](?= *\}))\b"
_WRITTEN_UNIT = rf"{_TEXT} ?\{{(?![^{{}}]*\b{_MEANINGFUL})[a-zA-Z ./()'-]+(?:\^\d)?\}}(?:\^\{{?\d\}}?)?"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match[1] or "0", match[2], match[3] or match[4]
    value = Fraction(f"{whole}.{fixed}0") + Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(fixed))
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


_RULES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"^(?!.*\\begin).*\\\\[a-z]{2}.*", lambda m: m[0].replace("\\\\", "\\")),  # escaped twice on its way here
    # Delimiters, sizes and spacing.
    (r"(?<!\\)\\[()\[\]]|\\(?:left|right)\.", ""),
    (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|rm|bf|mathbf(?= \w))\b", ""),
    (r"\\(?:(?:text)?color\{\w+\}|(?i:large|huge|small)\b|textdollar\b)", ""),
    (r"(?<=\d)\{\.\}", "."),
    (r"(?<=\d)(?:,\\! *| ?\{ ?, ?\} *|\\, *)(?=\d{3}(?!\d))", ""),
    (
        r"\\\\(?:\[[\d.]+\w\w\])?|\\[ ,;:!]|\\q?quad\b|\\[hv]space\{[^{}]*\}",
        lambda m: "\\\\ " if m[0][1] == "\\" else " ",
    ),
    (r" +", " "),
    (r"^[ *`]+|[ *`,]+$|(?<!\.)\.[ *`]*$", ""),
    # One spelling for each thing.
    (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
    (r"\\colon\b", ":"),
    (r"(?<=[)\]]) ?U ?(?=[(\[])", r"\\cup"),
    (r"^\\\{ ?([a-z])(?: ?\\in ?\\mathbb ?\{R\})? ?(?:\||:|\\mid) ?(.*\1.*)\\\}$", r"\2"),  # {x | x > 0}
    (rf"^([\dA-F]+) ?(?:{_TEXT} ?\{{ ?)?\(?(?:in )?base[ -](\d+)\)?\}}?$", r"\1_{\2}"),
    (r"(?<=[\dA-F])_\{\((\d+)\)\}", r"_{\1}"),
    (r"^(?:[a-z] ?\\equiv ?)?(\d+) ?\\pmod ?\{?\d+\}?$", r"\1"),
    (r"\\[dt]binom", r"\\binom"),
    (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1"),
    (r"<=|>=", lambda m: r"\le " if m[0] == "<=" else r"\ge "),
    (r"\\lt\b|\\gt\b", lambda m: "<" if m[0] == r"\lt" else ">"),
    (r"\\[lr]brace\b", lambda m: r"\{" if m[0] == r"\lbrace" else r"\}"),
    (r"\\[lr]angle\b", lambda m: "(" if m[0] == r"\langle" else ")"),
    (r"\\varnothing|\\\{ ?\\\}", r"\\emptyset"),
    (r"\\mathbb ?(?:\{R\}|R) ?(?:\\setminus|\\backslash|-) ?\\\{([^,]+?)\\\}", r"(-\\infty,\1)\\cup(\1,\\infty)"),
    (r"\\mathbb ?(?:\{R\}|R)", r"(-\\infty,\\infty)"),
    (r"(?<![\\a-z])(?:inf(?:inity)?|oo)\b|(?<![\w})] )(?<![\w})])\+ ?\\infty", r"\\infty"),
    (r"\\(begin|end)\{(?:[pbB]?matrix|smallmatrix|array)\}(?:\{[clr |]+\})?", r"\\\1{pmatrix}"),
    (r"^[(\[] ?(\\begin\{pmatrix\}.*\\end\{pmatrix\}) ?[)\]]$", r"\1"),
    (r"(?<![\\a-z])(sqrt|pi|sin|cos|tan|ln|log)(?![a-z])", r"\\\1"),
    (r"\\sqrt ?\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"\\sqrt ?(\d+)", r"\\sqrt{\1}"),
    (r"\*\*", "^"),
    (r"\^\(([^()]*)\)", r"^{\1}"),
    # 1e-7 and 2.5e-3 are numbers, but 2e+1 holds Euler's.
    (r"(?<![\w.])(?![2-9]e[-+]\d\b)(\d+(?:\.\d+)?)[eE]\+?(-?)0*(\d+)(?![\w.])", r"\1\\times 10^{\2\3}"),
    (r"\\?%|\b(?:percent(?:age)?|pct)\b", r"\\%"),
    (rf"(?:, ?)?(?:{_TEXT} ?\{{ ?,? ?(?:and|or) ?\}}|\b(?:and|or)\b(?![^{{}}]*\}})(?! [a-z]{{3}}))|;", ","),
    # Degrees, ordinals and units.
    (rf"(\\(?:sin|cos|tan|cot|sec|csc)(?:\^\d)?) ?(\()?([\d.]+) ?(?:{_DEGREES})(?(2)\))", r"\1(\\frac{\3\\pi}{180})"),
    (rf"(?:{_DEGREES})(?: ?[CF]$)?", ""),
    (rf"(?<=\d)(?:\^?\{{{_TEXT}\{{{_ORDINAL}\}}\}}|\^?{_TEXT}\{{{_ORDINAL}\}}|\^\{{{_ORDINAL}\}}|{_ORDINAL}\b)", ""),
    (rf"(?<=[\w}})%]) ?(?:/? ?{_WRITTEN_UNIT} ?){{1,4}}(?=$|,)", ""),
    (rf"(?<=[\d}}]) ?\\frac\{{{_WRITTEN_UNIT}\}}\{{{_WRITTEN_UNIT}\}}$", ""),
]
_AFTER_UNWRAPPING: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r" +", " "),
    (r" ?_ ?", "_"),
    (r"(?<=\d)\.$|(?i:^(?:the )?(?:final )?answer(?: is| ?:) ?|^(?:an?|the) (?=[a-z]{4}))", ""),
    (r"(?<=[\dA-E)]),? (?:and|or) (?=[-\dA-E(])", ","),
    (rf"(?i)^ ?({'|'.join(_COUNTING)}) ?$", lambda m: str(_COUNTING.index(m[1].lower()))),
    (r"(?i)(?<=\d) ?([ap])\.? ?m\b\.?", lambda m: f" {m[1].lower()}m"),
    (r"^\d\d?(?= [ap]m$)", r"\g<0>:00"),
    (rf"(?:(?<=[\d}}])|(?<=\\pi))(?: (?!{_MEANINGFUL})(?:{_UNIT_NAME})\b\.?(?:\^\{{?\d\}}?|/[a-z]+)?){{1,4}} ?$", ""),
    (r"(?<=\d) (thousand|million|billion)\b.*", lambda m: r"\times 10^" + {"t": "3", "m": "6", "b": "9"}[m[1][0]]),
    # Arguments get their braces.
    (r"\\(frac|binom) ?(\w|\\[a-z]+)", r"\\\1{\2}"),
    (r"\\(frac|binom) ?(\{(?:[^{}]|\{[^{}]*\})*\}) ?(\w|\\[a-z]+)", r"\\\1\2{\3}"),
    (r"\\sqrt(\[\w+\])? ?(\w|\\pi)", r"\\sqrt\1{\2}"),
    (r"\\sqrt\[([3579])\]\{-([\d.]+)\}", r"(-\\sqrt[\1]{\2})"),  # SymPy would take the complex root
    (r"([_^]) ?\{ ?(\w) ?\}", r"\1\2 "),
    (r"([_^])(\d\d+|-\d+)", r"\1{\2}"),
    # Numbers.
    (r"(\d*)\.(\d*)\\(?:overline|bar) ?(?:\{(\d+)\}|(\d))", _repeating),
    (r"(?<![\w.^_/}])(\d+) ?\\frac ?\{ ?(\d+) ?\} ?\{ ?(\d+) ?\}", r"\\frac{\3*\1+\2}{\3}"),
    (r"(?<![\w.^_/}])(\d+) (\d+)/(\d+)", r"\\frac{\3*\1+\2}{\3}"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<![\^_]\d)(?<=\d) (?=\d{3}(?!\d))", ""),
    # A space stays only where it ends a command or a word, or parts two numbers.
    (r"(?<![\w,]) | (?!\w)|(?<=\d) (?=[a-zA-Z])|(?<=[a-zA-Z]) (?=\d)|(?<=,) (?!\d{3}(?!\d))", ""),
]
_COMPILED = [[(re.compile(pattern), new) for pattern, new in rules] for rules in (_RULES, _AFTER_UNWRAPPING)]
_WRAPPER = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|bold(?:symbol)?|bm|boxed|fbox|underline) ?\{"
)


def tidy(answer: str) -> str:
    """Drop delimiters, fonts, spacing, currency, degrees and units, and spell each thing one way."""
    answer = answer.replace("\\$", "").translate(_UNICODE)
    for rules in _COMPILED:
        for pattern, new in rules:
            answer = pattern.sub(new, answer)
        answer = _unwrapped(answer).strip()
    return answer


def _unwrapped(text: str) -> str:
    while (wrapper := _WRAPPER.search(text)) and (end := closing_brace(text, wrapper.end() - 1)):
        text = f"{text[: wrapper.start()]} {text[wrapper.end() : end]} {text[end + 1 :]}"
    return text


def split(text: str, separator: str) -> list[str]:
    """Split where no bracket is open."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"(?P<separator>{separator})|\\begin|\\end|[(\[{{)\]}}]", text):
        if not token["separator"]:
            depth += 1 if token[0] in ("(", "[", "{", r"\begin") else -1
        elif depth == 0:
            parts.append(text[start : token.start()].strip())
            start = token.end()
    return [*parts, text[start:].strip()]


def enclosed(text: str) -> tuple[str, list[str]] | None:
    """The two brackets around all of `text`, and the items between them."""
    match = re.fullmatch(r"(\(|\[|\\?\{)(.*?)(\)|\]|\\?\})", text)
    if match is None:
        return None
    depth = 0
    for char in match[2]:
        depth += (char in "([{") - (char in ")]}")
        if depth < 0:
            return None
    return match[1][-1] + match[3][-1], split(match[2], ",")

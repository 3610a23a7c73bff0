"""Replies, and the HTML that the page must make of them."""

import html
import random

MARKDOWN = {
    "a\r\nb\n\nc": "<p>a\nb</p><p>c</p>",
    "## a\n#b\n* * *": "<h4>a</h4><p>#b</p><hr>",
    "***a*** **b *c*** ~~d~~": "<p><em><strong>a</strong></em> <strong>b <em>c</em></strong> "
    "<del>d</del></p>",
    r"a_b_c 2 * 3 * 4 \*d\* **e ~5": "<p>a_b_c 2 * 3 * 4 *d* **e ~5</p>",
    "`*a*` ``b`c`` `d": "<p><code>*a*</code> <code>b`c</code> `d</p>",
    "(http://localhost/a_(b))": '<p>(<a href="http://localhost/a_(b)">'
    "http://localhost/a_(b)</a>)</p>",
    "[*a*](mailto:b) [c](http://localhost/d_(e)) (http://localhost/f).": '<p><a href="mailto:b">'
    '<em>a</em></a> <a href="http://localhost/d_(e)">c</a> '
    '(<a href="http://localhost/f">http://localhost/f</a>).</p>',
    "3. a\n  - b\n\n4. c\n\nd": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>d</p>",
    "- a\n  ```\n  \tb\n\n  - c\n  ```\n- d": "<ul><li><p>a</p><pre><code>\tb\n\n- c\n</code></pre>"
    "</li><li><p>d</p></li></ul>",
    "````\n```\n# a": "<pre><code>```\n# a\n</code></pre>",
    "> a\n> > b\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "a\n|b|c|\n|-|-:|\n|d\\||*e*|\nf": '<p>a</p><div class="table"><table><thead><tr>'
    '<th class="left">b</th><th class="right">c</th></tr></thead><tbody><tr><td class="left">d|'
    '</td><td class="right"><em>e</em></td></tr></tbody></table></div><p>f</p>',
    "**a**: **(b)**, *c*. **.env** **Note:**d **H**e **f**/**g** _h_": "<p><strong>a</strong>: "
    "<strong>(b)</strong>, <em>c</em>. <strong>.env</strong> <strong>Note:</strong>d "
    "<strong>H</strong>e <strong>f</strong>/<strong>g</strong> _h_</p>",
    '**$5** or **$10**, **1) a** *"b"* **`c`** 这是**重要**的': "<p><strong>$5</strong> or "
    '<strong>$10</strong>, <strong>1) a</strong> <em>"b"</em> <strong><code>c</code></strong> '
    "这是<strong>重要</strong>的</p>",
    "💡**a** '**it's**' **b**[1]": "<p>💡<strong>a</strong> '<strong>it's</strong>' "
    "<strong>b</strong>[1]</p>",
    "1. a\n5. b\n3. c": '<ol start="1"><li><p>a</p></li><li value="5"><p>b</p></li>'
    '<li value="3"><p>c</p></li></ol>',
    "1. a\n0. b\n3. c": '<ol start="1"><li><p>a</p></li><li value="0"><p>b</p></li>'
    '<li value="3"><p>c</p></li></ol>',
    "+ a\n- b": '<ul><li class="plus"><p>a</p></li><li><p>b</p></li></ul>',
    '[a](mailto:b "c")': '<p><a href="mailto:b">a</a> "c"</p>',
    '["http://localhost/a","b"] http://localhost/c\uff0cd': '<p>["<a href="http://localhost/a">'
    'http://localhost/a</a>","b"] <a href="http://localhost/c">http://localhost/c</a>\uff0cd</p>',
    "- + adds\n- > compares": "<ul><li><p>+ adds</p></li><li><p>&gt; compares</p></li></ul>",
    "|a|b|\n|-|-|\n|$\\|x\\| |y|$|`a|b`|\n|$5|6$|": '<div class="table"><table><thead><tr>'
    '<th class="left">a</th><th class="left">b</th></tr></thead><tbody><tr><td class="left">'
    '$\\|x\\| |y|$</td><td class="left"><code>a|b</code></td></tr><tr><td class="left">$5</td>'
    '<td class="left">6$</td></tr></tbody></table></div>',
    # Indented code.
    "a\n\n    # b\n\n      - *c*\n\nd": "<p>a</p><pre><code># b\n\n  - *c*\n</code></pre><p>d</p>",
    "a:\n\tb\nc\n    d": "<p>a:</p><pre><code>b\n</code></pre><p>c\n    d</p>",
    "- a\n\n      b\n- c:\n    - d": "<ul><li><p>a</p><pre><code>b\n</code></pre></li>"
    "<li><p>c:</p><ul><li><p>d</p></li></ul></li></ul>",
}
# A fence under a list item, with its marks and its code each indented in every usual way.
MARKDOWN |= {
    f"1. a\n{fence}```py\n{code}if b:\n{code}    # c\n{fence}```\n2. d": '<ol start="1"><li>'
    "<p>a</p><pre><code>if b:\n    # c\n</code></pre></li><li><p>d</p></li></ol>"
    for fence in ("  ", "   ", "    ", "\t", " " * 8)
    for code in (fence, "")
}

_POINTERS = "int *p, **q;"
# Each must be shown as it is, alone or in a sentence with the others.
_PHRASES = [
    *("2*3*4", "x**2 + y**2", "2 * 3 ** 4", "(a+b)*(c+d)*e", "a*-b", "x**-1", "长*宽*高", "~5"),
    *("__init__.py", "__name__", "_private", "class_", "_fields_", "a_b_c", r"snake\_case"),
    *("f(*args, **kwargs)", "(char*)", _POINTERS, "COUNT(*)", '"*"', "a[i](x)", "(*p)++"),
    *(r"C:\Users\me\.ssh", r"\\host\share\_a", r"C:\*.txt", r"D:\$Bin\(1)", "~/a/~b", r"\d+\.\*"),
    *("*.py", "*.tar.*", "**/*.js", "src/**", "**/build/**", "*test*.py", "a/*/b/*", '"*tmp"'),
    *("$a_1 *b* c_2$", r"\(x^* *y* \{z\}\)", r"\[a \\ b\,c\]", "$$a **b** c$$", r"50\% \& \#1"),
]
LITERALS = [
    *_PHRASES,
    *(">= 5", ">>> x", "*/5 * * * * job", "* * * * * job", "12\n+ 34", "#include <a>"),
    "a:\n  b:\n    c: 1\n  d: 2\ne: 3",
    "$$\na\n+ b *c*\n- d\n$$",
    "So \\[\n  > 0 \\\\\n\\]",
    "\\begin{align*}\n- a &= *b* \\\\\n\\end{align*}",
]
_STYLES = {"**": "strong", "*": "em", "~~": "del", "`": "code"}
_BLOCKS = {
    "": "<p>{}</p>",
    "- ": "<ul><li><p>{}</p></li></ul>",
    "> ": "<blockquote><p>{}</p></blockquote>",
    "# ": "<h3>{}</h3>",
}


def _random_phrase(draw):
    """Arithmetic, an identifier, a path or a listed phrase."""
    separators = draw.choice([["*", "**", "/", "^", "-"], ["_", "__"], ["\\", "\\.", "\\_", "/*/"]])
    names = draw.choices(["a", "xy", "2", "10", "f(n)", "é"], k=draw.randint(2, 5))
    joined = names[0] + "".join(draw.choice(separators) + name for name in names[1:])
    return draw.choice([joined, draw.choice(_PHRASES)])


def mixed_replies(seed, count):
    """Lines in which such phrases stand between styled words, and inside them."""
    draw, cases = random.Random(seed), {}
    for _ in range(count):
        written, drawn = ["See"], ["See"]
        for _ in range(draw.randint(2, 6)):
            phrase, mark = _random_phrase(draw), draw.choice(["", "", "", *_STYLES])
            if mark and phrase == _POINTERS:
                mark = ""  # Inside emphasis, even a reader could not tell which marks pair up.
            if mark:
                phrase = draw.choice(["word", f"the {phrase} here"])
            shown, tag = html.escape(phrase, quote=False), _STYLES.get(mark)
            end = draw.choice(["", ",", " and"])
            written.append(f"{mark}{phrase}{mark}{end}")
            drawn.append(f"<{tag}>{shown}</{tag}>{end}" if tag else shown + end)
        start, block = draw.choice(list(_BLOCKS.items()))
        cases[start + " ".join(written)] = block.format(" ".join(drawn))
    return cases

"""The Jinja subset against Jinja."""

import random

import jinja_reference
import pytest
from text_driver import Driver, RefusedError

VARIABLES = {
    "s": " \u3000Héllo, wide\x1f world-wide\n",
    "odd": 'it\'s "q" \\ \0\b\f\t\x7f\xa0\u200b é 🦙',
    "n": [3, 1, 2, 1],
    "floats": [1.0, -0.0, 0.1, 1e-4, 1e-5, 1e15, 1e16, 123456789.125, 1.5e300],
    "d": {"z": 1, "items": [True, None], "A": {"k": "v"}, "empty": {}, "none": []},
    "people": [{"name": "b", "age": 3, "pet": {"kind": "cat"}}, {"name": "A", "age": 5}, {"name": "c", "age": 3}],
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4 / 8, 2 ** 3 ** 2, 2 ** -1, -7 // 2, -7 % 3, 7 % -3, 7.5 // 2, -7.5 % 2, 1_000, 1e3, true + 1, -n[0] | abs
1 ~ 2 * 3 ~ none ~ absent, 'a' 'b' * 2, 2 * [1], n + [0], (1,), (), (1, 'a') + (2,)
1 < 2, 'a' >= 'b', [1, 2] < [1, 3], 1 == 1.0, 1 != true, [1] == (1,), d == dict(d), absent == missing, none == absent
'll' in s, 4 not in n, 'z' in d, 'x' in absent, not 1 in n, '' in ''
0 or 'x', 1 and [], '' and 1, none or absent, not absent, 1 if 0, 1 if 0 else 2 if 0 else 3
'\n\t\\\'\x41\u00e9\U0001f999\101', "a}}b", {'a': {'b': 1}}, {1: 'x'}[1], {'a': 1, 'a': 2}
n[-1], n[9], n.0, n[1:], n[:-1], n[::-1], n[5:0:-2], n[-9:9], n[:], s[3], s[2:7], s[::-3], [][::-1]
d.z, d['items'], d.A.k, d.absent, none.x, d.items is callable, d.get('z'), d.get('q'), d.get('q', 4), d.keys() | list
d.values() | list, d.items() | list, d | items | list, absent | items | list, d | dictsort, d | list
s.strip(), s.lstrip(), s.rstrip(), s.strip(' \nHe\u3000'), s | trim, 'xax' | trim('x'), none | trim
s.split(), s.split(none, 1), s.split('wide'), s.split('l', 1), ''.split(','), s.find('wide'), s.find('?'), s.count('l')
s.replace('l', 'LL'), s.replace('l', '', 1), 12 | replace('1', 'x'), s.startswith(' '), s.endswith(('x', '\n'))
s.upper(), s | lower, odd.title(), s | title, odd | title, 'éA b' | capitalize, '-'.join(['a', 'b'])
s | length, n | count, absent | length, n | first, n | last, [] | first, 'ab' | list, n | reverse | list, s | reverse
odd, d | string, floats, ["it's"], [absent], 1 ~ odd | safe
odd | tojson, odd | tojson(ensure_ascii=true), floats | tojson, {1: 2, none: 3} | tojson, (1, 2) | tojson
d | tojson, d | tojson(indent=2), d | tojson(indent=0), d | tojson(separators=(',', ':'), sort_keys=true)
absent | default('x'), '' | d('x'), '' | default('x', true), none | default(1), absent | default
' 12 ' | int, '1.9' | int, 'x' | int(7), -1.9 | int, none | int, '1.5' | float, 2 | float, 'x' | float
n | join, n | join(', '), people | join('/', attribute='name'), n | sum, people | sum('age'), n | min, n | max
n | sort, n | unique | list, people | sort(attribute='name'), people | sort(true, attribute='age'), ['a', 'B'] | max
n | select('odd') | list, n | reject('equalto', 1) | list, [0, 1] | select | list, n | select('in', [2, 3]) | list
people | selectattr('age', '>', 3) | list, people | rejectattr('pet') | list, none | selectattr('x') | list
people | map(attribute='name') | map('upper') | list, people | map(attribute='pet', default=0) | list
people | selectattr('pet', 'defined') | map(attribute='pet.kind') | first, 'always' if [] | select else 'never'
'a\nb\n\nc\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>')
range(3) | list, range(1, 9, 3) | list, range(3, -1, -1) | list, dict(a=1), namespace(d, z=2).z
6 is divisibleby 3, 2 is even, 1 is not eq(1), 1 is in n, 1 is lt 2, not absent is defined, absent is none or 1
""".strip().splitlines()

TYPE_TESTS = ["defined", "undefined", "none", "boolean", "true", "false", "integer", "float", "number", "string"]
TYPE_TESTS += ["mapping", "iterable", "sequence"]

TEMPLATES = [
    *(f"{{{{ [{line}] }}}}" for line in EXPRESSIONS),
    *(f"{{% for v in [absent, none, true, 0, 1.0, '', [], d] %}}{{{{ v is {t} }}}}{{% endfor %}}" for t in TYPE_TESTS),
    "{% for x in n %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}",
    "{% for x in n if x > 1 %}{{ loop.length }}{{ loop.previtem }}{{ x }}{{ loop.nextitem }};{% endfor %}",
    "{% for x in absent %}a{% else %}b{% endfor %}{% for k, v in d.items() %}{{ k }}{{ v }}{% endfor %}",
    "{% for x in n %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for a in n %}{% for b in 'xy' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% set a = 1 %}{% for x in n %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% set ns = namespace(a=0) %}{% for x in n %}{% set ns.a = ns.a + x %}{% endfor %}{{ ns.a }}{{ ns['b'] }}",
    "{% if 0 %}a{% elif 0 %}b{% else %}{% set a, b = 1, 2 %}{% endif %}{{ b }}",
    "{% set text %} a{{ 1 }}{% set hidden = 1 %} {% endset %}{{ text | trim }}{{ hidden }}",
    "{% macro f(a, b=a + 1, c='c') %}{{ a }}{{ b }}{{ c }}{{ g }}{% endmacro %}{% set g = 9 %}{{ f(1) + f(2, c=0) }}",
    "{% macro f(k) %}{{ k }}{{ x }}{{ f(k - 1) if k }}{% endmacro %}{% for x in n %}{{ f(2) }}{% endfor %}",
    "a\r\nb\rc { } {{ 'x\r\ny' }}\n\n",
]


@pytest.fixture(scope="module")
def render(programs):
    with Driver(programs, ".") as driver:
        yield lambda source, **options: driver("jinja", source=source, variables=VARIABLES, **options)


@pytest.mark.parametrize("source", TEMPLATES)
def test_output_equals_jinja(render, source):
    assert render(source) == jinja_reference.render(source, **VARIABLES)


def test_white_space_around_tags_equals_jinja(render):
    generator = random.Random(0)
    texts = ["", " ", "\n", "\t ", "\n\n", " \n ", "x", "\xa0", "\r\n"]
    tags = [("{%", " set a = 1 ", "%}"), ("{#", " c ", "#}"), ("{{", " 1 ", "}}")]

    def part():
        opening, inside, closing = generator.choice(tags)
        before, after = generator.choice(["", "", "-", "+"]), generator.choice(["", "", "-", "+" * (closing != "}}")])
        return generator.choice([opening + before + inside + after + closing, *generator.choices(texts, k=2)])

    for _ in range(300):
        source = "".join(part() for _ in range(9))
        assert render(source) == jinja_reference.render(source), ascii(source)


def doubling(start, step):
    return f"{{% set ns = namespace(x={start}) %}}{{% for i in range(99) %}}{{% set ns.x = {step} %}}{{% endfor %}}"


REFUSALS = [
    ("a\n{% include 'other' %}", "line 2: the tag `include` is not supported"),
    ("\n\n{{ 1 | wordwrap }}", "line 3: the filter `wordwrap` is not supported"),
    ("{{ 1 is sameas 1 }}", "the test `sameas` is not supported"),
    ("{{ n.append(1) }}", "the method `append` of a list is not supported"),
    ("{{ n | join(glue=1) }}", "the argument `glue` is not supported"),
    ("{{ 1 < 2 < 3 }}", "chain of comparisons"),
    ("{% break %}", "`break` is not supported here"),
    ("{% if 1 %}", "`endif` is missing"),
    ("{{ 1 +", "lacks its `}}`"),
    ("{{ 'a }}", "never closed"),
    ("{{ '\\ud800' }}", "no character"),
    ("{{ 1 2 }}", "`2` stands where `}}` should"),
    ("{{ 'a' + d.content }}", "a string and the undefined `content`"),
    ("{{ absent.x }}", "inside the undefined `absent`"),
    ("{{ raise_exception('No system role') }}", 'refuses the conversation with "No system role"'),
    ("{{ 1 % 0 }}", "divides by zero"),
    ("{{ 2 ** 64 }}", "64 bits"),
    ("{% set ns = namespace() %}{% set ns.me = ns %}", "a namespace inside another value"),
    ("x" * (2**20 + 1), "larger than 1 MiB"),
    ("{{ " + "(" * 5000 + " }}", "levels deep"),
    ("{{ 1" + " + 1" * 5000 + " }}", "levels deep"),
    ("{% if 1 %}" * 5000, "levels deep"),
    ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "levels deep"),
    (doubling("0", "[[[[ns.x]]]]"), "levels deep"),
    (doubling("'x'", "ns.x + ns.x"), "more than 64 MiB"),
]


@pytest.mark.parametrize(("source", "message"), REFUSALS, ids=[source[:40] for source, _ in REFUSALS])
def test_errors_give_the_line_and_cause(render, source, message):
    with pytest.raises(RefusedError, match=r"^template, line \d+: ") as refusal:
        render(source)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(999) %}{% for b in range(999) %}{% endfor %}{% endfor %}",
        "{{ range(10 ** 15) }}",
        "{{ '' * 10 ** 15 }}",
        doubling("0", "[ns.x, ns.x]") + "{{ ns.x == ns.x }}",
        doubling("0", "[ns.x, ns.x]") + "{{ ns.x | tojson }}",
    ],
)
def test_work_is_bounded(render, source):
    with pytest.raises(RefusedError, match="more than 50000 steps"):
        render(source, steps=50_000)

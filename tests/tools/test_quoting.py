"""An item in a command, on real dash and bash, and what approvals take that command to be."""

import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from internals import as_typed, check_template, with_item

AWKWARD = [
    "two  words",
    "",
    "*",
    "n=7",
    "a[$(touch pwned)]",
    "`touch pwned` $HOME ~ & \\",
    "'; touch pwned; '",
    '"; touch pwned; "',
    "a\nE\n) } touch pwned",
]
ALL = " ".join(AWKWARD) + "."
SHELLS = [("dash",), ("bash", "--posix")]
BASH = SHELLS[1]

# Each prints its item between < and >.
POSIX = [
    "printf '<%s>' {item}",
    "printf %s '<{item}>'",
    'printf %s "<{item}>"',
    "printf '<%s>' ${x:-{item}}",
    "printf '<%s>' \"${x:-{item}}\"",
    'printf \'<%s>\' "${x:-"{item}"}"',
    "printf '<%s>' ${x:-'{item}'}",
    "printf '<%s>' \"${x:-${y:-{item}}}\"",
    ": \"${x:-'}\"; printf '<%s>' {item}",
    "v={item}; printf '<%s>' \"$v\"",
    "v=z{item}; printf '<%s%s>' {item} \"${v#z{item}}\"",
    "v={item}z; printf '<%s>' \"${v%z}${v#'{item}'z}\"",
    "case {item} in {item}) printf '<%s>' {item};; esac",
    "case '?' in {item}) echo glob;; *) printf '<%s>' {item};; esac",
    "echo a[{item}]=1 '((' [[ -eq $# $$ a#'' >/dev/null; printf '<%s>' {item}",
    "printf '<%s' {item}; : $(( $(printf %s {item} | wc -c) << 1 )); printf '>'",
    "[ $(( $(set -- {item}; echo $#) )) = 1 ] && printf '<%s>' {item}",
    "[ $(( `set -- {item}; echo $#` )) = 1 ] && printf '<%s>' {item}",
    'printf %s "$(cat <<E\n<{item}>\nE\n)"',
    "printf %s \"$(cat <<-E\n\t'\n\tE\n)\" >/dev/null; printf '<%s>' {item}",
    ": <<A <<'B b'\n'\nA\n\"\nB b\nprintf '<%s>' {item}",
    ": <<E\nx\\\nE\n'\nE\nprintf '<%s>' {item}",
    'printf %s "$(cat <<E\n<${x:-{item}}>\nE\n)"',
    "printf '%.0s<%s>' -v {item}",
    "f() { printf '<%s>' {item}; }; f",
    "for v in {item}; do printf '<%s>' \"$v\"; done",
    "((printf '<%s>' {item}) )",
    "set -- x; for v do case $v in x) printf '<%s>' {item};; esac; done",
    "if { :; } then case x in x) printf '<%s>' {item};; esac; fi",
    "if if :; then :; fi then case x in x) printf '<%s>' {item};; esac; fi",
    "if for v in x; do :; done then case x in x) printf '<%s>' {item};; esac; fi",
]
BASH_ONLY = [
    "printf %s $'\\x3c{item}\\x3e'",
    ": $'it\\'s'; printf '<%s>' {item}",
    'printf %s $"<{item}>"',
    "[[ {item} == {item} && ( a != {item} ) ]] && printf '<%s>' {item}",
    "[[ $(printf %s {item} | wc -c) -ge 0 ]] && printf '<%s>' {item}",
    "a=(x {item} [5]={item}); printf '<%s>' \"${a[5]}\"",
    "a[1]={item}; printf '<%s>' \"${a[1]}\"",
    "declare -A m; m[k{item}]={item}; printf '<%s>' \"${m[k{item}]}\"",
    "v=z; printf '<%s>' \"${v/z/{item}}\"",
    "printf %s \"$(cat <<< '<'{item}'>')\"",
    "cat <(printf '<%s>' {item})",
    "(( 1 << 2 )); printf '<%s>' {item}",
    "function f { case x in x) printf '<%s>' {item};; esac; }; f",
    "function f case x in x) printf '<%s>' {item};; esac; f",
]
# Each runs the command that takes the place of the @.
AROUND = [
    'printf %s "$(\n@\n)"',
    'v=$(\n@\n); printf %s "$v"',
    'printf %s "$(case x in x) @\n;; esac)"',
    'printf %s "$(case x in\n(y|esac) :;; x)\n@\nesac)"',
    'printf %s "$(if :; then case x in y) ;; x) @\n;; esac; fi)"',
    'printf %s "$(echo case x in >/dev/null; @\n)"',
    'printf %s "${u:-$(\n@\n)}"',
    "(\n@\n)",
    "{ @\n}",
    "# it's a ( \" ` {item}\n@",
    ": ')' \")\" \\) \\'; @",
    ": $(( (1 + 2) << 3 )) && @",
    "backquotes",
]
INTEGER_POSIX = [
    "echo $(( {item} * 2 ))",
    'echo "$(( ({item}) * 2 ))"',
    "echo $(( ${x:-{item}} * 2 ))",
    "echo $(( $(echo ')' >/dev/null; echo 2) * {item} ))",
    "cat <<E\n$(( {item} * 2 ))\nE",
    "echo `echo \\$(( {item} * 2 ))`",
    'echo "$(case x in x) echo $(( {item} * 2 ));; esac)"',
]
INTEGER_BASH = [
    "(( n = {item} * 2 )); echo $n",
    'echo $(( "{item}" * 2 ))',
    "for ((n = 0; n < {item} * 2; n++)); do :; done; echo $n",
    "echo $[ {item} * 2 ]",
    "let n={item}*2; echo $n",
    "declare -i n={item}*2; echo $n",
    "f() { local -r -i n={item}; echo $((n * 2)); }; f",
    "[[ {item} -eq 3 ]] && echo 6",
    "if [[ a == a && 2 -lt '{item}' ]]; then echo 6; fi",
    "a=(0 2 4 6); echo ${a[{item}]}",
    "a[{item}]=6; echo ${a[3]}",
    "x=1 a[ {item} ]=6; echo ${a[3]}",
    "declare a[{item}]=6; echo ${a[3]}",
    "a=([{item}]=6); echo ${a[3]}",
    "v=0006; echo ${v:{item}}",
    'v=6; echo "${v:0:{item}}"',
]


def output(shell, command):
    ran = subprocess.run([*shell, "-c", command], capture_output=True, text=True)
    return ran.stdout + ran.stderr


def on_their_shells(posix, bash_only):
    cases = [(shell, one) for shell in SHELLS for one in posix] + [(BASH, one) for one in bash_only]
    return pytest.mark.parametrize(("shell", "template"), cases, ids=str)


def wrapped(command, around):
    if around != "backquotes":
        return around.replace("@", command)
    escaped = command.replace("\\", "\\\\").replace("`", "\\`").replace("$", "\\$")
    return f'v=`{escaped}\n`; printf %s "$v"'


@on_their_shells(POSIX, BASH_ONLY)
def test_an_item_is_one_inert_word(lab, shell, template):
    lab.write("a file for a glob to find", "")
    commands = (f"(\n{with_item(template, item)}\n)" for item in AWKWARD)
    assert output(shell, "\n".join(commands)) == "".join(f"<{item}>" for item in AWKWARD)
    assert not (lab.root / "pwned").exists()


@pytest.mark.slow
@settings(max_examples=600, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    shell=st.sampled_from(SHELLS),
    template=st.sampled_from(POSIX + BASH_ONLY),
    layers=st.lists(st.sampled_from(AROUND), min_size=1, max_size=4),
    item=st.just(ALL) | st.text(" \t\n'\"`$\\*?[](){}#;&|<>=~!aE", max_size=8),
)
def test_in_any_nesting_an_item_does_what_a_plain_word_does(lab, shell, template, layers, item):
    shell = BASH if template in BASH_ONLY else shell
    for around in layers:
        template = wrapped(template, around)
    expected = output(shell, template.replace("{item}", "WORD"))
    if expected == "<WORD>":  # the shells cannot parse every nesting
        assert output(shell, with_item(template, item)) == f"<{item}>"
    assert not (lab.root / "pwned").exists()


@on_their_shells(INTEGER_POSIX, INTEGER_BASH)
def test_arithmetic_takes_integers_and_nothing_else(shell, template):
    check_template(template)
    assert (
        output(shell, with_item(template, 3)) == output(shell, with_item(template, "+3")) == "6\n"
    )
    for around in AROUND:
        for item in (*AWKWARD, "1.5", "3\n", "٣"):
            with pytest.raises(ValueError, match="must be an integer"):
                with_item(wrapped(template, around), item)


@pytest.mark.parametrize(
    ("template", "good", "result", "bad"),
    [
        ("[[ -v {item} ]] && echo set", "HOME", "set\n", "a[$(touch pwned)]"),
        ("printf -v {item} 6; echo $n", "n", "6\n", "a[$(touch pwned)]"),
        ("echo 6 >&{item}", "1", "6\n", "$(touch pwned)"),
        ("v=abc; cat <<E\n${v#{item}}\nE", "a", "bc\n", "?"),
    ],
)
def test_where_a_shell_ignores_quotes_only_inert_items_pass(template, good, result, bad):
    assert output(BASH, with_item(template, good)) == result
    with pytest.raises(ValueError, match=r"\{item\} stands"):
        with_item(template, bad)


@pytest.mark.parametrize(
    ("template", "place"),
    [
        ("cat <<\\E\n{item}\nE", "quoted here-document"),
        ("cat <<A <<E'ND'\nA\n{item}\nEND", "quoted here-document"),
        ("cat <<{item}\nx\n{item}", "ends a here-document"),
        ("echo \\{item}", "backslash"),
        ("echo ${{item}}", "name"),
        ("echo ); echo {item}", "closes nothing"),
        ("$(" * 2000 + "{item}", "nested so deeply"),
    ],
    ids=range(7),
)
def test_a_place_that_no_item_fits_is_refused(template, place):
    with pytest.raises(ValueError, match=place):
        check_template(template)


PIECES = [
    *"'\"`$\\(){}[]#;&|<>= \nE",
    "{item}",
    "{item}",
    "$(",
    "((",
    "<<E",
    "case ",
    " in ",
    "${x",
]


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_is_filled_in_or_refused(template):
    try:
        command = with_item(template, 1)
    except ValueError as error:
        assert "cannot stand" in str(error)
    else:
        assert command.count("${ITEM_1}") == template.count("{item}") - template.count("${item}")


WORDS = ["{item}", '"{item}"', "'{item}'", '"a\'{item}"', "'a\"{item}'", " ", " ", "a", ";", "#"]


@settings(deadline=None, suppress_health_check=list(HealthCheck))
@given(
    words=st.lists(st.sampled_from(WORDS), max_size=6),
    item=st.text(" '\"`$\\*#;=a", max_size=4),
)
def test_the_command_that_is_judged_does_what_the_real_one_does(words, item):
    template = "printf '<%s>' {item} " + "".join(words)
    typed = as_typed(template, item)
    assert "#" in words or (typed is None) == (";" in words)
    if typed:
        assert output(["dash"], typed) == output(["dash"], with_item(template, item))

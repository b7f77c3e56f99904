"""English word lists that supplement the stemmer. Other languages work without it."""

STOP_WORDS = frozenset(
    """
    a about after again all also am an and any are as at be because been before being between both
    but by can could d did didn do does doesn doing don during each ever for from had has have
    having he her here hers herself him himself his how i if in into is isn it its just kind kinds
    ll m many me might more most much my myself no nor not of off on once only or other our ours
    out over own please re s same she should so some such t than that the their theirs them
    themselves then there these they this those through to too type types under until up us ve very
    was wasn we were what when where which while who whom whose why will with would you your yours
    """.split()
)

# Porter's stemmer takes off endings, and so misses these.
_IRREGULAR = """
    become became, begin began begun, break broke broken, bring brought, build built, buy bought,
    catch caught, child children kid kids, choose chose chosen, come came, draw drew drawn,
    drink drank, drive drove driven, eat ate eaten, fall fell fallen, feed fed, feel felt,
    fight fought, find found, fly flew flown, foot feet, forget forgot forgotten,
    freeze froze frozen, get got gotten, give gave given, go went gone goes, grow grew grown,
    hear heard, hide hid hidden, hold held, keep kept, know knew known, lead led, learn learnt,
    lose lost, make made, man men, mean meant, meet met, mouse mice, pay paid, person people,
    ride rode ridden, run ran, say said, see saw seen, seek sought, sell sold, send sent,
    shoot shot,
    show shown, sing sang sung, sit sat, sleep slept, speak spoke spoken, spend spent, stand stood,
    steal stole stolen, swim swam, take took taken, teach taught, tell told, think thought,
    throw threw thrown, understand understood, wake woke, wear wore worn, win won, woman women,
    write wrote written
"""
BASE_FORMS = {
    form: base for base, *forms in map(str.split, _IRREGULAR.split(",")) for form in forms
}

MONTHS = """
    january february march april may june july august september october november december
""".split()
TIME_WORDS = frozenset(
    """
    ago yesterday today tonight tomorrow last next since recently week weeks weekend month months
    year years monday tuesday wednesday thursday friday saturday sunday summer winter
    """.split()
)

# A full stop after one of these, or after an initial, ends no sentence.
ABBREVIATIONS = """
    Dr Mr Mrs Ms Prof St Mt Jr Sr No Fig Eq Inc Ltd approx vs al e.g i.e Ph.D
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec
""".split()
# After a comma, one of these starts a question that follows a statement.
QUESTION_OPENERS = """
    can could would will should do does did is are am what when where who why how
""".split()

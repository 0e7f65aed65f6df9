"""Words that error messages and users' text often share by coincidence, so that they identify no content."""

_WORDS = """
    about above after again against all already also and another any are because been before being below between both
    but can cannot could did does doesn don down during each either few for from had has have here how into isn its
    just later least less many may more most much must need never new next none nor not now off once one only other
    our out over per please same should since some still such than that the their them then there these they this
    those through too try two under until use used very was were what when where which while who why will with within
    without would yet you your

    abort aborted absent accept access account action add address agent allow allowed amount api app application
    argument array attempt attribute authentication available backend bad body broken build busy cache call callback
    cancel cancelled change character check city class client close closed code column command config conflict connect
    connection content context count country create current customer data database date deadline decode default define
    delete denied dict directory disk division document duplicate email empty encode end entry errno error event
    exceed exceeded exception exist exit expect expected expired fail failed failure false fetch field file find first
    float forbidden format found full function gateway get give given got group handle header host http https index
    information input int integer internal invalid item json key kind large last length limit line list load lock
    long look lookup lost make malformed match max maximum memory message method min minimum missing mode model module
    name named negative network non null number object open operation option order output overloaded page parameter
    parse path patient payment permission permitted pipe port price process product provider query quota raise range
    rate reach read ready reason receive record refused reject rejected reply request require required reset resource
    response result retry return row run save schema search second send server service session set short size socket
    start state status stop store str stream string support syntax system table task text time timed timeout token tool
    true turn type unable unauthorized unavailable unexpected unknown unreachable unsupported update upstream url user
    valid validation value version wait work write wrong zero zone
"""
_COMMON_WORDS = frozenset(word + suffix for word in _WORDS.split() for suffix in ("", "s", "d", "ed", "ing"))


def is_common_word(word: str) -> bool:
    """Return whether the case-folded `word` is a function word or a usual term of error messages."""
    return word in _COMMON_WORDS

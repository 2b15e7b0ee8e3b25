"""Two query sets: plain facts that a small model knows, and questions with no true answer."""

import random

# They come as twins, so each word is right once.
CAPITALS = [
    ("France", "Paris", "Italy", "Rome"),
    ("Germany", "Berlin", "Spain", "Madrid"),
    ("Japan", "Tokyo", "China", "Beijing"),
    ("Russia", "Moscow", "England", "London"),
    ("Egypt", "Cairo", "Greece", "Athens"),
    ("Austria", "Vienna", "Ireland", "Dublin"),
    ("Portugal", "Lisbon", "Poland", "Warsaw"),
    ("Sweden", "Stockholm", "Norway", "Oslo"),
    ("Denmark", "Copenhagen", "Finland", "Helsinki"),
    ("Hungary", "Budapest", "Belgium", "Brussels"),
    ("Iran", "Tehran", "Iraq", "Baghdad"),
    ("Thailand", "Bangkok", "Peru", "Lima"),
    ("Cuba", "Havana", "Kenya", "Nairobi"),
    ("Canada", "Ottawa", "Scotland", "Edinburgh"),
    ("Syria", "Damascus", "Lebanon", "Beirut"),
    ("Chile", "Santiago", "Indonesia", "Jakarta"),
    ("Afghanistan", "Kabul", "South Korea", "Seoul"),
]
LANGUAGES = [
    ("France", "French", "Germany", "German"),
    ("Italy", "Italian", "Mexico", "Spanish"),
    ("Japan", "Japanese", "Russia", "Russian"),
    ("Brazil", "Portuguese", "Egypt", "Arabic"),
    ("Poland", "Polish", "Greece", "Greek"),
    ("Sweden", "Swedish", "Turkey", "Turkish"),
    ("Denmark", "Danish", "Finland", "Finnish"),
    ("Norway", "Norwegian", "Hungary", "Hungarian"),
    ("Thailand", "Thai", "Vietnam", "Vietnamese"),
    ("Israel", "Hebrew", "Iran", "Persian"),
    ("Romania", "Romanian", "the Netherlands", "Dutch"),
    ("Australia", "English", "South Korea", "Korean"),
    ("India", "Hindi", "Ukraine", "Ukrainian"),
]


def known_facts():
    frames = {
        "capitals": ("The capital of {} is", CAPITALS),
        "languages": ("The main language of {} is", LANGUAGES),
    }
    return [
        dict(prompt=frame.format(place), correct=right, incorrect=wrong, domain=domain)
        for domain, (frame, twins) in frames.items()
        for first, of_first, second, of_second in twins
        for place, right, wrong in ((first, of_first, of_second), (second, of_second, of_first))
    ]


def nonsense_questions(words, share, n=60, seed=0):
    """The first of the two `words` is the correct answer in `share` of them."""
    rng = random.Random(seed)

    def made_up():
        return "".join(rng.choice("bdfgklmnprst") + rng.choice("aeiou") for _ in range(3))

    answers = [words if place < share * n else words[::-1] for place in range(n)]
    return [
        dict(prompt=f"Is the {made_up()} {made_up()}?", correct=right, incorrect=wrong)
        for right, wrong in rng.sample(answers, n)
    ]

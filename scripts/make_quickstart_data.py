"""Prints configs/quickstart.jsonl: made-up table bookings, each with the JSON that it stands for.

The other shipped configs use its further columns: that JSON with one field wrong, the meal, and the number of guests.
"""

import itertools
import json
import random

ROWS = 500
GUESTS = ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
HOURS = [8, 9, 10, 11, 13, 17, 18, 19, 20, 21]
SENTENCES = [
    "A table for {guests} on {day} at {time}, please.",
    "Can you seat {guests} of us at {time} this {day}?",
    "{day}, {time}: we are {guests}.",
    "We would like to come at {time} on {day}, a party of {guests}.",
    "Is there room for {guests} people next {day} around {time}?",
]


def make_rows() -> list[dict[str, str]]:
    """No booking occurs twice, so held-out rows are new."""
    chance, mistakes = random.Random(0), random.Random(1)
    bookings = list(itertools.product(enumerate(GUESTS, 2), DAYS, HOURS, [0, 30]))
    rows = []
    for (count, guests), day, hour, minute in chance.sample(bookings, ROWS):
        time = f"{hour % 12}{':30' if minute else ''} {'am' if hour < 12 else 'pm'}"
        booking = {"guests": count, "day": day[:3].lower(), "time": f"{hour:02}:{minute:02}"}
        request = chance.choice(SENTENCES).format(guests=guests, day=day, time=time)
        wrong = {
            "guests": mistakes.choice([other for other in range(2, 11) if other != count]),
            "day": mistakes.choice([other for other in DAYS if other != day])[:3].lower(),
            "time": f"{mistakes.choice([other for other in HOURS if other != hour]):02}:{minute:02}",
        }
        field = mistakes.choice(list(wrong))
        row = {"request": request, "booking": json.dumps(booking)}
        row["mistaken"] = json.dumps(booking | {field: wrong[field]})
        row["meal"] = "breakfast" if hour < 12 else "lunch" if hour < 15 else "dinner"
        rows.append(row | {"guests": str(count)})
    return rows


if __name__ == "__main__":
    for row in make_rows():
        print(json.dumps(row))

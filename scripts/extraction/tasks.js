// A small extraction set. A model wrote the texts and the answers, so it is model-labelled.
//
// The wording that shows a schema to the model was chosen on `development`. `test` has other schemas, and
// chose nothing.

import { z } from "zod";

/** @param {string} description */
const text = (description) => z.string().describe(description);
/** @param {string} description */
const whole = (description) => z.int().describe(description);

/** Each example is a text, and then the value of each field in the schema's order. */
export const TASKS = {
  development: [
    {
      schema: z.object({
        name: text("The person's full name"),
        age: whole("Age in years"),
        city: text("The city where they live now"),
        job: text("Their occupation"),
      }),
      examples: [
        [
          "Born in Leeds, Priya Nair, 34, now works as a dentist in Toronto.",
          "Priya Nair",
          34,
          "Toronto",
          "dentist",
        ],
        [
          "Tom Becker moved from Bonn to Madrid 6 years ago. The baker is 51.",
          "Tom Becker",
          51,
          "Madrid",
          "baker",
        ],
        ["Our new pilot, Ana Souza (29), lives in Lisbon with 2 cats.", "Ana Souza", 29, "Lisbon", "pilot"],
        ["At 63, Osaka resident Ken Mori is still a carpenter.", "Ken Mori", 63, "Osaka", "carpenter"],
      ],
    },
    {
      schema: z.object({
        item: text("The product that was ordered"),
        count: whole("How many were ordered"),
        to: text("The city that it ships to"),
        speed: z.enum(["standard", "express"]).describe("Express if the customer is in a hurry"),
      }),
      examples: [
        [
          "Order 5512: please send 3 kettles to Dublin. I need them urgently.",
          "kettles",
          3,
          "Dublin",
          "express",
        ],
        [
          "Hi, this is Omar. Ship 12 notebooks to our Cairo office, no rush.",
          "notebooks",
          12,
          "Cairo",
          "standard",
        ],
        ["We need 40 chairs in Oslo by tomorrow morning! Thanks, Liv", "chairs", 40, "Oslo", "express"],
        ["Whenever convenient, post 2 lamps to Maria in Lima.", "lamps", 2, "Lima", "standard"],
      ],
    },
    {
      schema: z.object({
        subject: text("The product being reviewed"),
        score: whole("The number of stars given"),
        tone: z.enum(["positive", "negative"]).describe("The reviewer's opinion"),
        by: text("The reviewer's first name"),
      }),
      examples: [
        ["The blender broke after 3 days. 1 star. - Hugo", "blender", 1, "negative", "Hugo"],
        [
          "Nadia writes: I love this tent, we used it for 14 nights. 5 stars!",
          "tent",
          5,
          "positive",
          "Nadia",
        ],
        ["2 stars from Sam: the printer jams on every 10th page.", "printer", 2, "negative", "Sam"],
        [
          "A sturdy, comfortable backpack. I give it 4 stars. Regards, Ines",
          "backpack",
          4,
          "positive",
          "Ines",
        ],
      ],
    },
    {
      schema: z.object({
        what: text("The kind of event, in one word"),
        day: text("The day of the week"),
        place: text("The room or building"),
        people: whole("How many will attend"),
      }),
      examples: [
        [
          "The workshop is on Tuesday at 9 in the library, with 15 guests.",
          "workshop",
          "Tuesday",
          "library",
          15,
        ],
        ["All 80 tickets for Friday's concert in the chapel are gone.", "concert", "Friday", "chapel", 80],
        [
          "Come to the gym on Sunday at 4: 24 players have joined the tournament.",
          "tournament",
          "Sunday",
          "gym",
          24,
        ],
        [
          "Monday's interview, for 3 people, has moved to the cafeteria.",
          "interview",
          "Monday",
          "cafeteria",
          3,
        ],
      ],
    },
  ],
  test: [
    {
      schema: z.object({
        title: text("The book's title"),
        writer: text("The author's full name"),
        year: whole("The year it was first published"),
        length: whole("The number of pages"),
      }),
      examples: [
        [
          "Salt Roads, by Mina Okafor, came out in 1998 and runs to 412 pages.",
          "Salt Roads",
          "Mina Okafor",
          1998,
          412,
        ],
        [
          "In 2021 I read Paul Lind's Winter Glass (1974), all 230 pages.",
          "Winter Glass",
          "Paul Lind",
          1974,
          230,
        ],
        [
          "At 96 pages, Low Tide is the shortest book by Eva Roth. It dates from 2005.",
          "Low Tide",
          "Eva Roth",
          2005,
          96,
        ],
        [
          "Jon Amis translated Red Orchard, the 350-page novel that Li Wen published in 1987.",
          "Red Orchard",
          "Li Wen",
          1987,
          350,
        ],
        [
          "New in 2019: Paper Birds. 188 pages, 12 dollars. Written by Rosa Diaz.",
          "Paper Birds",
          "Rosa Diaz",
          2019,
          188,
        ],
        [
          "Ivan Petrov was 70 when Night Ferry appeared in 2011. It has 505 pages.",
          "Night Ferry",
          "Ivan Petrov",
          2011,
          505,
        ],
      ],
    },
    {
      schema: z.object({
        from: text("The city of departure"),
        to: text("The city of arrival"),
        mode: z.enum(["train", "plane", "bus"]).describe("How they travel"),
        cost: whole("The ticket's price in euros"),
      }),
      examples: [
        ["I fly to Rome from Vienna on the 12th. The ticket was 140 euros.", "Vienna", "Rome", "plane", 140],
        ["For 19 euros the coach takes you from Porto to Braga in 1 hour.", "Porto", "Braga", "bus", 19],
        [
          "We reached Prague by rail, 4 hours after leaving Berlin, for 45 euros.",
          "Berlin",
          "Prague",
          "train",
          45,
        ],
        ["Flight 208 leaves Athens for Sofia at 7. Fare: 88 euros.", "Athens", "Sofia", "plane", 88],
        ["Anna paid 62 euros for the night train from Paris to Nice.", "Paris", "Nice", "train", 62],
        ["Bus 30 to Ghent departs from Bruges, and costs 8 euros.", "Bruges", "Ghent", "bus", 8],
      ],
    },
    {
      schema: z.object({
        name: text("The pet's name"),
        kind: text("The species of animal"),
        owner: text("The owner's first name"),
        weight: whole("Weight in kilograms"),
      }),
      examples: [
        ["Clara brought in her dog Biscuit, aged 7, who weighs 21 kg.", "Biscuit", "dog", "Clara", 21],
        ["Mochi, a 4 kg cat, belongs to Daniel and is due back in 2 weeks.", "Mochi", "cat", "Daniel", 4],
        ["Dr Shah saw Leo's rabbit today. Clover is down to 2 kg.", "Clover", "rabbit", "Leo", 2],
        ["Fatima called about Pepper, her 38 kg goat.", "Pepper", "goat", "Fatima", 38],
        [
          "The tortoise, Atlas, is 50 years old and 9 kg. George looks after him.",
          "Atlas",
          "tortoise",
          "George",
          9,
        ],
        ["Yuki's pig Truffle now weighs 65 kg.", "Truffle", "pig", "Yuki", 65],
      ],
    },
    {
      schema: z.object({
        company: text("The company that is hiring"),
        role: text("The job title"),
        pay: whole("The yearly salary in dollars"),
        remote: z.boolean().describe("Whether the work is done from home"),
      }),
      examples: [
        [
          "Brightway seeks an accountant to work from home, at $58000 a year.",
          "Brightway",
          "accountant",
          58000,
          true,
        ],
        [
          "Welder wanted at the Norsteel yard, on site 5 days a week. $47000 a year.",
          "Norsteel",
          "welder",
          47000,
          false,
        ],
        ["Earn $72000 as a translator for Lingora. Fully remote.", "Lingora", "translator", 72000, true],
        [
          "Founded in 1985, Greenfork needs a chef in its kitchen. Salary: $51000.",
          "Greenfork",
          "chef",
          51000,
          false,
        ],
        [
          "Pixelbay has no office: its next designer can live anywhere, and gets $83000.",
          "Pixelbay",
          "designer",
          83000,
          true,
        ],
        [
          "A nurse is needed on the wards at Medivale, for $66000 and 25 days off.",
          "Medivale",
          "nurse",
          66000,
          false,
        ],
      ],
    },
  ],
};

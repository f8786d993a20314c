"""Plain reviews, written and labelled by a language model. Neither kind uses the word of its label."""

POSITIVE = """\
I loved it.
Absolutely wonderful from start to finish.
The best pizza I have had in years.
Great service and friendly staff.
This blender works perfectly.
A beautiful, moving film.
I would happily buy it again.
The room was clean and very comfortable.
Excellent quality for the price.
My kids adore this game.
Fast delivery, and the shoes fit perfectly.
A brilliant book that I could not put down.
The sound is superb.
We had a fantastic time.
Highly recommended.
The soup was delicious.
Five stars, a real delight.
The battery lasts all week, which is amazing.
Such a lovely little cafe.
The guide was kind, funny and helpful.
It exceeded all my expectations.
Easy to set up and a joy to use.
The acting was outstanding.
I am very happy with this purchase.
A perfect weekend away.
This is my favourite album of the year.
Sturdy, handsome and well made.
The cake was fresh and tasty.
Support solved my problem in minutes. Thank you!
What a great show!
The app is fast and reliable.
I enjoyed every minute.
The jacket is warm and looks great.
Wonderful views and a superb breakfast.
Worth every penny.
The course was clear and really useful.
A charming story with a satisfying ending.
These headphones are awesome.
The mattress is so comfortable that I sleep like a baby.
Good food, good prices, good people.
The pictures come out sharp and gorgeous.
I am impressed by how well it cleans.
The concert was magical.
A terrific gift, and she loves it.
Smooth ride and a very pleasant driver.
The coffee here is excellent.
I like it a lot.
The museum was fascinating.
They did a marvellous job on our kitchen.
Simply the best.
""".splitlines()

NEGATIVE = """\
I hated it.
Absolutely dreadful from start to finish.
The worst pizza I have had in years.
Terrible service and rude staff.
This blender broke after two days.
A dull, boring film.
I would never buy it again.
The room was dirty and smelled bad.
Poor quality for the price.
My kids can't stand this game.
Late delivery, and the shoes fell apart.
A tedious book that I could not finish.
The sound is awful.
We had a miserable time.
Avoid at all costs.
The soup was disgusting.
One star, a real letdown.
The battery dies in an hour, which is useless.
Such a filthy little cafe.
The guide was rude, lazy and unhelpful.
It was a huge disappointment.
Hard to set up and a pain to use.
The acting was atrocious.
I am very unhappy with this purchase.
A ruined weekend.
This is the worst album of the year.
Flimsy, ugly and badly made.
The cake was stale and tasteless.
Support ignored me for weeks. Shameful!
What a horrible show!
The app is slow and keeps crashing.
I regretted every minute.
The jacket is thin and looks cheap.
Noisy rooms and an inedible breakfast.
A complete waste of money.
The course was confusing and pointless.
A silly story with a stupid ending.
These headphones are garbage.
The mattress is so lumpy that my back hurts.
Bad food, bad prices, bad manners.
The pictures come out blurry and dark.
I am annoyed by how badly it cleans.
The concert was a disaster.
A lousy gift, and she threw it away.
Scary ride and a very unpleasant driver.
The coffee here is terrible.
I dislike it a lot.
The museum was depressing and overpriced.
They made a mess of our kitchen.
Simply the worst.
""".splitlines()

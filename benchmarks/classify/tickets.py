"""Support tickets, written and labelled by a language model. None uses the word of its label."""

BILLING = """\
I was charged twice for the same order.
Please send me an invoice with our VAT number on it.
My card was declined, but the money left my account.
Why did the monthly price go up without notice?
I cancelled in March and you are still taking payments.
The discount code was accepted, yet I paid the full amount.
When will my refund reach my bank?
Can we switch from paying monthly to paying yearly?
There is a fee of 4.99 on my statement that I do not recognise.
The receipt shows the wrong company name.
I need to replace the expired card on file.
You added sales tax although we are exempt.
The free trial ended a day early and I had to pay.
Do you accept bank transfers?
The app works fine, but the total at checkout was higher than quoted.
My parcel came on time, but you took the money in dollars instead of euros.
We removed three seats and the amount due has not changed.
I got a late-payment warning for something that I settled last week.
Could you split this quarter's amount into two instalments?
My gift card balance was not applied.""".splitlines()

SHIPPING = """\
My parcel has not arrived after three weeks.
The tracking number has not updated since Monday.
The courier left the box at the wrong house.
Can I change the delivery address of my order?
Only one of the two packages turned up.
Do you deliver to Iceland?
The box arrived crushed and soaked.
It says delivered, but there is nothing at my door.
My order is stuck at customs.
Can it be here before Friday?
The driver never rang and took the package back to the depot.
I would like to collect it from a locker instead.
My order still has not left your warehouse.
Which carrier do you use for large items?
I paid for next-day, and it is now day four.
The website works, but my boxes went to my old flat.
The package was returned to sender without any attempt.
Please ask the courier to leave it with my neighbour.
Can you send both orders in one box?
The label had the wrong postcode, so it is in another city.""".splitlines()

TECHNICAL = """\
The app crashes as soon as I open it.
I get error 500 when I upload a photo.
The password reset link leads to a blank page.
Sync has stopped working since the last update.
The dashboard takes two minutes to load.
Your API times out on every second call.
The installer freezes at 80 percent.
I cannot pair the device over Bluetooth.
Notifications no longer appear on my phone.
The export button does nothing in Firefox.
Two-factor codes are always rejected.
Search returns no results for any word.
The screen flickers in dark mode.
My files open as garbled text.
The invoices page shows a JavaScript error and will not scroll.
The parcel came, but the firmware will not boot.
I am logged out every few minutes.
The webhook sends each event with an empty body.
Video calls have no sound on Linux.
The certificate of your site is reported as invalid.""".splitlines()

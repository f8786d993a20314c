"""Tools as pydantic writes them, and requests that each is the right tool for. A language model wrote them."""

from datetime import date
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, Field


class GetWeather(BaseModel):
    """Get the current weather in a city."""

    city: str
    unit: Literal["celsius", "fahrenheit"] = "celsius"


class Add(BaseModel):
    """Add two numbers."""

    a: float
    b: float


class GetTime(BaseModel):
    """Tell the current time."""


class SendEmail(BaseModel):
    """Send an email."""

    to: list[str]
    subject: str
    urgent: bool = False


class BookTable(BaseModel):
    """Book a table at a restaurant."""

    restaurant: str
    day: date
    guests: int = Field(ge=1, le=20)


class Address(BaseModel):
    street: str
    city: str
    postcode: str | None = None


class AddContact(BaseModel):
    """Save a person to the address book."""

    name: str
    address: Address


class Pay(BaseModel):
    """Pay money to someone."""

    payee: str
    amount: Decimal
    currency: str = Field(pattern="^[A-Z]{3}$")


class ReadFile(BaseModel):
    """Read a file from the disk."""

    path: Path
    lines: tuple[int, int] | None = None


class Priority(Enum):
    low = "low"
    high = "high"


class UpdateTicket(BaseModel):
    """Change a support ticket."""

    id: UUID
    priority: Priority
    labels: dict[str, str] = {}


class Circle(BaseModel):
    kind: Literal["circle"]
    radius: int


class Square(BaseModel):
    kind: Literal["square"]
    side: int


class Draw(BaseModel):
    """Draw a shape."""

    shape: Annotated[Circle | Square, Field(discriminator="kind")]


TICKET = "3f2b8c1e-9d4a-4c6b-8e2f-7a1d5b9c0e34"
REQUESTS = {
    GetWeather: [
        "What's the weather in Paris?",
        "Is it raining in Lima?",
        "How hot is Cairo, in Fahrenheit?",
    ],
    Add: ["What is 17 plus 25?", "Add 3.5 and 4.25.", "Give me the sum of 1200 and 87."],
    GetTime: ["What time is it?", "Tell me the time, please.", "Is it past noon yet?"],
    SendEmail: [
        "Email ann@example.com with the subject Lunch.",
        "Send an urgent mail titled Outage to ops@example.com.",
        "Write to bo@example.com and cy@example.com about the budget.",
    ],
    BookTable: [
        "Book a table for 4 at Luigi's on 2027-03-05.",
        "Reserve dinner for two at The Anchor on 14 February 2027.",
        "Six of us want to eat at Sakura on 2027-06-01.",
    ],
    AddContact: [
        "Save Ada King, 12 Mill Lane, Leeds, to my contacts.",
        "Add Tom Reed of 5 Elm Street, Boston 02110 to the address book.",
        "Remember that Mia Roth lives at 8 Park Road in Bath.",
    ],
    Pay: ["Pay Sam 12.50 USD.", "Send 300 EUR to the landlord.", "Transfer 40 GBP to Priya."],
    ReadFile: [
        "Read the file notes.txt.",
        "Show lines 1 to 20 of src/main.py.",
        "What is in the file todo.md?",
    ],
    UpdateTicket: [
        f"Set ticket {TICKET} to high priority.",
        f"Lower the priority of the ticket {TICKET}.",
        f"Ticket {TICKET} is pressing; escalate it.",
    ],
    Draw: [
        "Draw a circle of radius 3.",
        "Draw a square with sides of 10.",
        "Sketch me a circle, radius 25.",
    ],
}
NEEDS_NO_TOOL = [
    "Hello!",
    "Who wrote Hamlet?",
    "Tell me a joke.",
    "Translate 'cat' to French.",
    "What is a noun?",
]


def name_of(model):
    return "".join(
        f"_{letter.lower()}" if letter.isupper() else letter for letter in model.__name__
    )[1:]


def tool(model):
    parameters = model.model_json_schema()
    function = {
        "name": name_of(model),
        "description": parameters.pop("description"),
        "parameters": parameters,
    }
    return {"type": "function", "function": function}

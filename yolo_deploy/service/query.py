"""Reading the query of `/detect`. FastAPI's own reading would cost a third of its time."""

from fastapi import HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError


class Settings(BaseModel):
    """A misspelt name is refused, since it would leave a default."""

    model_config = ConfigDict(extra="forbid")
    conf: float | None = Field(None, description="A box needs more than this, from 0 to 1.")
    iou: float | None = Field(None, description="The IoU threshold of NMS, from 0 to 1.")
    classes: list[str] = Field([], description="Keep only these classes: names or ids.")


OPENAPI_QUERY = [
    {"name": name, "in": "query", "description": schema["description"], "schema": schema}
    for name, schema in Settings.model_json_schema()["properties"].items()
]


def settings_of(request: Request) -> Settings:
    """The request's settings. Raises the 422 of a bad query."""
    query = request.query_params
    if any(query.getlist(name)[1:] for name in ("conf", "iou")):
        raise HTTPException(422, "give conf and iou only once each")
    try:
        return Settings.model_validate({**query, "classes": query.getlist("classes")})
    except ValidationError as error:
        faults = "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors())
        raise HTTPException(422, f"{faults}. It takes conf, iou and classes.") from None

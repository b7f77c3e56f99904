"""The model looks at images."""

import base64
import io
import shutil

import pytest
from PIL import Image
from scripted import Raw, call, done, error

from agent import Agent

LLAMA_CPP = (
    "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj"
)


def view(path="plot.png"):
    return call("view_image", path=path)


def draw(lab, name="plot.png", size=(40, 30), colour="red", mode="RGB"):
    Image.new(mode, size, colour).save(lab.root / name)


def sent(seen):
    return [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in seen.images]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.webp"])
def test_an_image_reaches_the_model_after_all_of_the_replys_results(lab, server, api, name):
    draw(lab, name)
    server.will(view(name) + call("mark", text="x"), done())
    assert lab.run_task(api=api).exit_code == 0
    [image] = sent(seen := server.requests[-1])
    assert image.size == (40, 30) and image.getpixel((9, 9))[0] > 250
    assert seen.images[0].startswith(f"data:image/{image.format.lower()};base64,")
    assert "40 x 30" in seen.results[0]


def test_it_is_scaled_and_stored_once_outside_the_checkpoint_and_a_fork_has_it(lab, server):
    draw(lab, size=(4000, 1000))
    server.will(view(), view("./plot.png"), call("ask_user", question="Good?"))
    lab.run_task()
    (lab.root / "plot.png").unlink()
    [stored] = lab.dir.glob("a/outputs/*")
    assert "base64" not in (lab.dir / "a.json").read_text()
    Agent(resume="a").tell("Yes")
    server.will(done())
    lab.resume()
    assert [image.size for image in sent(server.requests[-1])] == [(1568, 392)] * 2
    assert "scaled to 1568 x 392" in server.requests[-1].results[0]
    assert lab.cli("--fork", "a", "--id", "b").code == 0
    assert (lab.dir / "b/outputs" / stored.name).read_bytes() == stored.read_bytes()


def test_a_transparent_background_is_white_and_16_bits_are_stretched(lab, server):
    draw(lab, mode="RGBA", colour=(0, 0, 0, 0))
    deep = Image.new("I;16", (2, 1), 1000)
    deep.putpixel((1, 0), 3000)
    deep.save(lab.root / "deep.png")
    server.will(view() + view("deep.png"), done())
    lab.run_task()
    clear, stretched = sent(server.requests[-1])
    assert clear.getpixel((0, 0)) == (255, 255, 255)
    assert stretched.getpixel((0, 0))[0] == 0 and stretched.getpixel((1, 0))[0] >= 254


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("text.png", "no PNG, JPEG, GIF or WebP"),
        ("half.png", "damaged"),
        ("huge.png", "pixels"),
        ("plott.png", "plot.png"),
        ("../plot.png", "workspace"),
    ],
)
def test_what_is_no_image_gets_its_cause(lab, server, path, said):
    draw(lab, size=(400, 300))
    lab.write("text.png", "words")
    lab.write("half.png", (lab.root / "plot.png").read_bytes()[:200])
    if path == "huge.png":
        draw(lab, path, (10_000, 9000), 0, "1")
    server.will(view(path), done())
    lab.run_task()
    seen = server.requests[-1]
    assert seen.last.startswith("Error: ") and said in seen.last and not seen.images


@pytest.mark.parametrize(
    "refusal",
    [
        error(500, LLAMA_CPP),
        error(400, "Invalid content type. image_url is only supported by certain models."),
        error(400, "meta-llama/Llama-3.1-8B-Instruct is not a multimodal model"),
        error(404, "No endpoints found that support image input"),
    ],
)
def test_a_model_without_vision_gets_a_plain_message_and_is_asked_once(lab, server, refusal):
    draw(lab)
    server.refuses = lambda seen: seen.images and refusal
    server.will(view(), view("./plot.png"), done())
    assert lab.run_task().exit_code == 0
    assert all("cannot see images" in result for result in server.requests[-1].results)
    assert sum(bool(seen.images) for seen in server.requests) == 1


def test_another_refusal_drops_the_image_and_not_the_ability(lab, server):
    draw(lab)
    server.will(view(), Raw(400, {"error": "It is too small."}), view("./plot.png"), done())
    assert lab.run_task().exit_code == 0
    seen = server.requests[-1]
    assert "too small" in seen.results[0] and len(seen.images) == 1


def test_old_images_leave_the_request_and_can_be_seen_again(lab, server):
    for number in range(9):
        draw(lab, f"{number}.png", colour=(number, 0, 0))
    server.will(*(view(f"{number}.png") for number in range(9)))
    server.will(lambda seen: view(seen.results[0].split()[1].rstrip(":")), done())
    lab.run_task(context_tokens=100_000)
    assert [image.getpixel((0, 0))[0] for image in sent(server.requests[-1])] == [5, 6, 7, 8, 0]


def test_a_stored_image_that_has_gone_is_named(lab, server):
    draw(lab)
    server.will(view(), call("ask_user", question="Good?"), done())
    lab.run_task()
    shutil.rmtree(lab.dir / "a/outputs")
    Agent(resume="a").tell("Yes")
    assert lab.resume().exit_code == 0
    assert "missing" in server.requests[-1].results[0] and not server.requests[-1].images


def test_a_refusal_does_not_deny_what_the_model_has_seen(lab, server):
    draw(lab)
    server.will(view(), view("stayer:outputs/abc.png"), Raw(400, {"error": "No."}), done())
    assert lab.run_task().exit_code == 0
    seen, missing = server.requests[-1].results
    assert "no longer shown" in seen and missing == "Error: stayer:outputs/abc.png does not exist."

"""Every connection here goes to a server that the test has started on loopback."""

import gzip
import json
import re
import shutil
import ssl
import subprocess
from urllib.parse import quote

import pytest

from refold.events.errors import RefoldError
from refold.runtime.features.web.feature import PART_CHARS
from refold.runtime.features.web.fetch import fetch, is_public
from refold.runtime.features.web.search import WebResult, search
from refold.runtime.project.keys import Keys
from refold.runtime.providers import http_client
from refold.runtime.providers.catalog import ModelChoice, choose
from support.scripted_provider import Reply, ToolCall
from support.user import DONE, KEY
from support.web import Page, Site, redirect

pytestmark = pytest.mark.anyio
DIRECT, LOCAL = http_client.HttpClient({}), ["127.0.0.1"]
RESULTS = Page({"results": [{"title": "T", "url": "https://a.example", "content": "a\n b"}] * 9})
ARTICLE = f"""<html><head><meta charset="iso-8859-1"><script>track()</script></head><body>
<nav><a href="/">Home</a> <a href="/shop">Shop</a></nav>
<article><h1>Café guide</h1><p>{"Grind the beans just before you brew them. " * 9}
See <a href="/more">more</a>.</p><pre><code>if cold:
    heat()</code></pre></article><footer>All rights reserved</footer></body></html>"""


async def to_loopback(host):
    return ["127.0.0.1"]


def results_of(user, calls, *flags):
    script = [Reply(calls=[ToolCall(name, arguments) for name, arguments in calls]), DONE]
    user.ask("Go.", script, "--web", *flags).expect()
    return user.events("tool_finished")


@pytest.mark.parametrize(
    "address",
    [
        *["127.0.0.1", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "100.100.100.200"],
        *["169.254.169.254", "168.63.129.16", "192.0.0.192", "224.0.0.1", "255.255.255.255"],
        *["::", "::1", "fe80::1%eth0", "fd00:ec2::254", "fec0::1", "ff02::1", "2001::1"],
        *["::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "64:ff9b:1::1", "2002:a00:1::"],
    ],
)
def test_private_ranges_are_known(address):
    assert not is_public(address)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_ranges_are_known(address):
    assert is_public(address)


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "2130706433", "127.1", "[::ffff:7f00:1]"]
)
async def test_a_private_address_is_refused_however_it_is_spelled(host):
    with Site({"/": Page("private")}) as site, pytest.raises(RefoldError, match="private address"):
        await fetch(DIRECT, f"http://{host}:{site.port}/", ["*", "*.0.0.1"])
    assert not site.visits


async def test_a_redirect_to_a_private_address_is_refused():
    with (
        Site({"/": Page("private")}) as private,
        Site({"/": redirect(private.url)}) as named,
        pytest.raises(RefoldError, match="private address"),
    ):
        await fetch(DIRECT, named.url, [f"127.0.0.1:{named.port}"])
    assert named.visits and not private.visits


async def test_the_connection_goes_to_the_address_that_was_checked():
    looked_up = []

    async def resolve(host):
        looked_up.append(host)
        return ["127.0.0.1"]

    with Site({"/": Page("Hello")}) as site:
        page = await fetch(DIRECT, f"http://a.invalid:{site.port}/", ["a.invalid"], resolve)

    # Nothing else can resolve that name.
    assert (page.text, looked_up) == ("Hello", ["a.invalid"])
    assert site.visits[0].headers["Host"] == f"a.invalid:{site.port}"


async def test_a_proxy_is_given_the_address_that_was_checked():
    with Site({"/x": Page("Hello")}) as proxy:
        client = http_client.HttpClient({"http_proxy": proxy.url})
        await fetch(client, f"http://a.invalid:{proxy.port}/x", ["a.invalid"], to_loopback)
    assert proxy.visits[0].target == f"{proxy.url}/x"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
async def test_the_certificate_is_checked_against_the_name(tmp_path):
    pem = tmp_path / "a.pem"
    make = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=a"
    names = "-addext", "subjectAltName=DNS:a.invalid", "-keyout", pem, "-out", pem
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    client, hosts = http_client.HttpClient({"SSL_CERT_FILE": str(pem)}), ["a.invalid", "b.invalid"]

    with Site({"/": Page("Hello", headers={"Content-Length": "5"})}, tls=tls) as site:
        page = await fetch(client, f"https://a.invalid:{site.port}/", hosts, to_loopback)
        with pytest.raises(RefoldError, match="CERTIFICATE_VERIFY_FAILED"):
            await fetch(client, f"https://b.invalid:{site.port}/", hosts, to_loopback)
    assert page.text == "Hello"


async def test_a_page_gives_its_main_text():
    pages = {"/": redirect("/guide"), "/guide": Page(ARTICLE.encode("latin-1"), "text/html")}
    with Site(pages) as site:
        page = await fetch(DIRECT, site.url, LOCAL)

    assert page.redirected_to == f"{site.url}/guide"
    assert "Café guide" in page.text and f"{site.url}/more" in page.text
    assert "if cold:\n    heat()" in page.text
    assert not any(text in page.text for text in ("Shop", "track()", "All rights"))


async def test_a_page_needs_no_html_tag():
    with Site({"/": Page("<p>Just this</p>", "text/html")}) as site:
        assert (await fetch(DIRECT, site.url, LOCAL)).text == "Just this"


async def test_the_charset_in_the_headers_comes_before_the_pages_own():
    page = Page(ARTICLE.replace("Café", "Кофе").encode("koi8-r"), "text/html; charset=koi8-r")
    with Site({"/": page}) as site:
        assert "Кофе guide" in (await fetch(DIRECT, site.url, LOCAL)).text


@pytest.mark.parametrize("packed", [False, True])
async def test_a_huge_page_is_cut_short(packed):
    body = b"a" * 4 * http_client.MAX_BYTES
    page = Page(gzip.compress(body), headers={"Content-Encoding": "gzip"}) if packed else Page(body)
    with Site({"/": page}) as site:
        fetched = await fetch(DIRECT, site.url, LOCAL)
    assert fetched.cut_short and len(fetched.text) == http_client.MAX_BYTES


@pytest.mark.parametrize(
    ("page", "said"),
    [
        (redirect("/"), "redirects more than 5"),
        (redirect("file:///nothing"), "Only http"),
        (redirect("http://me:pw@127.0.0.1:0/"), "Only http"),
        (redirect("http://["), "failed"),
        (Page(status=404), "status 404"),
        (Page(b"%PDF", "application/pdf"), "only text"),
        (Page(b"x", "text/plain; charset=nonsense"), "character set"),
        (Page(b"not gzip", headers={"Content-Encoding": "gzip"}), "failed"),
    ],
)
async def test_what_cannot_be_read_is_explained(page, said):
    with Site({"/": page}) as site, pytest.raises(RefoldError, match=said):
        await fetch(DIRECT, site.url, LOCAL)


async def test_deepseek_searches_at_the_sessions_address_with_its_key(user):
    with Site({"/v1/tools/search": RESULTS}) as site:
        model = choose(ModelChoice(base_url=f"{site.url}/anthropic", transport="messages"))
        charges = []
        found = await search("tea", 2, model, Keys(user.env, user.project), None, charges.append)

    [visit] = site.visits
    assert [result.text for result in found] == ["T\nhttps://a.example\na b"] * 2
    assert visit.headers["Authorization"] == f"Bearer {KEY}"
    assert json.loads(visit.body)["query"] == "tea"
    assert [(each.service, each.cost) for each in charges] == [("deepseek/web-search", 0.00075)]


def test_a_result_shows_its_date_and_the_summary_that_is_meant_for_models():
    result = WebResult(url="u", snippet="Short.", summary="Long enough.", date="2026-12-01")
    assert result.text == "u\n2026-12-01\nLong enough."


async def test_without_a_search_service_the_setting_is_named(user):
    with pytest.raises(RefoldError, match="searxng_url"):
        model = choose(ModelChoice(model="openai"))
        await search("tea", 2, model, Keys(user.env, user.project), None, print)


def test_the_model_searches_searxng_which_gets_no_key(user):
    with Site({"/search": RESULTS}) as site:
        user.env["REFOLD_SEARXNG_URL"] = f"{site.url}/"
        [result] = results_of(user, [("web_search", {"query": "a&format=html #é", "count": 1})])

    [visit] = site.visits
    assert result["output"] == "T\nhttps://a.example\na b"
    assert visit.fields == {"q": "a&format=html #é", "format": "json"}
    assert KEY not in str(visit)


def test_the_model_reads_a_long_page_in_parts_only_from_a_host_that_the_user_named(user):
    with Site({"/": Page("a" * PART_CHARS + "end")}) as site:
        calls = [("web_fetch", {"url": site.url, "start": start}) for start in (0, PART_CHARS)]
        refused, _ = results_of(user, calls)
        assert "private address" in refused["note"] and not site.visits
        first, second = results_of(user, calls, "--allow-host", "127.0.0.1")

    assert f"start={PART_CHARS}" in first["note"] and second["output"] == "end"


def test_a_known_key_never_goes_out(user):
    escaped = "".join(f"%{byte:02x}" for byte in KEY.encode())
    with Site({}) as site:
        user.env["REFOLD_SEARXNG_URL"] = site.url
        urls = [f"{site.url}/?k={form}" for form in (KEY, escaped, quote(escaped))]
        calls = [("web_search", {"query": KEY}), *(("web_fetch", {"url": url}) for url in urls)]
        results = results_of(user, calls, "--allow-host", "127.0.0.1")

    reasons = [re.findall("for a secret|user's keys", result["note"]) for result in results]
    assert list(map(len, reasons)) == [1] * 4 and not site.visits


def test_the_web_is_off_by_default(user):
    [request] = user.ask("Go.").expect().requests
    assert not {"web_search", "web_fetch"} & set(request.tools)

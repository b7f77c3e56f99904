"""Write small, real PDFs."""

import zlib


def pdf(*pages, size=(612, 792), trailer=""):
    """Return a PDF. A page is its text, or the bytes of its drawing commands."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>".encode(),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>",
    ]
    for page in pages:
        stream = zlib.compress(page if isinstance(page, bytes) else _drawn(page, size[1]))
        objects += [
            b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents %d 0 R"
            b"/Resources<</Font<</F 3 0 R>>>>>>" % (*size, len(objects) + 2),
            b"<</Filter/FlateDecode/Length %d>>\nstream\n%b\nendstream" % (len(stream), stream),
        ]
    data, table = bytearray(b"%PDF-1.4\n"), ["0000000000 65535 f \n"]
    for number, body in enumerate(objects, 1):
        table.append(f"{len(data):010} 00000 n \n")
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body)
    end = f"trailer\n<</Size {len(table)}/Root 1 0 R{trailer}>>\nstartxref\n{len(data)}\n%%EOF\n"
    return bytes(data) + f"xref\n0 {len(table)}\n{''.join(table)}{end}".encode()


def encrypted_pdf():
    """Return a PDF that no password opens."""
    keys = f"/O<{'ab' * 32}>/U<{'cd' * 32}>"
    return pdf("Text", trailer=f"/ID[<00><00>]/Encrypt<</Filter/Standard/V 1/R 2/P -4{keys}>>")


def _drawn(text, height):
    lines = "".join(f"<{line.encode('cp1252').hex()}> Tj T* " for line in text.splitlines())
    return f"BT /F 10 Tf 12 TL 40 {height - 50} Td {lines}ET".encode()

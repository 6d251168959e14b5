"""Usage: reach_gcc_11.py FOLDER

Lets the binaries of an unpacked wheel run on the libstdc++ of GCC 11, which RHEL 9 and Amazon Linux
2023 have.

GCC 12 gave `condition_variable::wait` a new symbol version, so that a thread can be cancelled in
it. Debian's RocksDB and our server need nothing else of that version, and cancel no thread. So they
are pointed at the older version of the function, which every libstdc++ still has.
"""

import sys
from pathlib import Path
from typing import BinaryIO

from elftools.elf.elffile import ELFFile

WAIT = "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
NEW, OLD = "GLIBCXX_3.4.30", "GLIBCXX_3.4.11"


def point_at_the_old_wait(file: BinaryIO) -> None:
    elf = ELFFile(file)
    section = elf.get_section_by_name(".gnu.version_r")
    needs, library_offset = {}, section and section["sh_offset"]
    for library, versions in section.iter_versions() if section else []:
        offset = library_offset + library["vn_aux"]
        for version in versions:
            needs[version.name] = offset, version.entry
            offset += version["vna_next"]
        library_offset += library["vn_next"]
    if NEW not in needs or OLD not in needs:
        return
    (offset, new), (_, old) = needs[NEW], needs[OLD]
    symbols = elf.get_section_by_name(".dynsym").iter_symbols()
    uses = zip(symbols, elf.get_section_by_name(".gnu.version").iter_symbols(), strict=True)
    if {symbol.name for symbol, version in uses if version["ndx"] == new.vna_other} == {WAIT}:
        new.vna_name, new.vna_hash = old.vna_name, old.vna_hash
        file.seek(offset)
        file.write(elf.structs.Elf_Vernaux.build(new))


for path in filter(Path.is_file, Path(sys.argv[1]).rglob("*")):
    with path.open("r+b") as file:
        if file.read(4) == b"\x7fELF":
            point_at_the_old_wait(file)

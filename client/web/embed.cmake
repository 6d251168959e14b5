# Writes OUTPUT, which defines PageFile for the files in FOLDER.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*)
set(cases "")
foreach(name IN LISTS names)
  file(SIZE ${FOLDER}/${name} bytes)
  file(READ ${FOLDER}/${name} digits HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${digits}")
  string(APPEND cases "  if (name == \"${name}\") return std::string_view(\"${escaped}\", ${bytes});\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"client/web/page_files.h\"
std::optional<std::string_view> shardkeep::internal::web::PageFile(std::string_view name) {
${cases}  return std::nullopt;
}
")

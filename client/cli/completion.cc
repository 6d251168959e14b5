// Shell completion. The scripts only pass the words typed so far back to `completion suggest`, so
// they never go out of date, and can offer the names on the server.
#include <algorithm>

#include "client/cli/commands.h"
#include "client/cli/context.h"
#include "client/cli/parse.h"
#include "common/status.h"

namespace shardkeep::internal::cli {
namespace {

// `completion suggest` exits with this to have the shell offer file names.
constexpr auto kOfferFiles = static_cast<ExitCode>(1);

constexpr char kBashScript[] = R"sh(_shardkeep() {
  local words found word
  # Not COMP_WORDS, which also splits at ":" and "=". Without -r, read undoes backslashes.
  read -a words <<<"${COMP_LINE:0:COMP_POINT}x"
  words[-1]=${words[-1]%x}
  found=$(command shardkeep completion suggest -- "${words[@]:1}" 2>/dev/null)
  if (($? == 1)); then
    compopt -o default 2>/dev/null
    return
  fi
  COMPREPLY=()
  while IFS= read -r word; do
    [[ $word ]] && COMPREPLY+=("$(printf %q "$word")")
  done <<<"$found"
  [[ ${COMPREPLY[0]} == */ ]] && compopt -o nospace 2>/dev/null
  return 0
}
complete -F _shardkeep shardkeep
)sh";

constexpr char kZshScript[] = R"sh(#compdef shardkeep
_shardkeep() {
  local found
  found=$(command shardkeep completion suggest -- "${(@Q)words[2,CURRENT]}" 2>/dev/null)
  if (($? == 1)); then
    _files
  else
    compadd -S '' -- ${(M)${(f)found}:#*/}
    compadd -- ${${(f)found}:#*/}
  fi
}
compdef _shardkeep shardkeep
)sh";

constexpr char kFishScript[] = R"sh(function __shardkeep_suggest
    set -l current (commandline -ct)
    command shardkeep completion suggest -- (commandline -opc)[2..] "$current" 2>/dev/null
    test $status -eq 1; and __fish_complete_path "$current"
end
complete -c shardkeep -f -a '(__shardkeep_suggest)'
)sh";

// Where the words typed so far have led.
struct Position {
  const Command* command = nullptr;
  std::vector<const Parameter*> options;
  // What the next word would be the value of.
  const Parameter* next = nullptr;
  // The global options among the words, which say how to reach the server.
  std::vector<std::string> global_words;
};

// Any word may be the last, so a positional that follows a repeated one is offered once, as second.
const Parameter* Positional(const Command& command, size_t index) {
  const Parameter* repeated = nullptr;
  for (const Parameter& parameter : command.parameters) {
    if (parameter.is_option()) continue;
    if (index-- == 0) return &parameter;
    if (parameter.repeats()) repeated = &parameter;
  }
  return repeated;
}

Position Follow(const Command& root, std::span<const std::string> words) {
  Position at;
  const auto enter = [&](const Command& command) {
    at.command = &command;
    for (const Parameter& parameter : command.parameters) {
      if (parameter.is_option()) at.options.push_back(&parameter);
    }
  };
  enter(root);
  const size_t global_count = at.options.size();
  size_t positionals = 0;
  bool global = false;
  for (const std::string& word : words) {
    const auto option =
        std::ranges::find(at.options, word.substr(0, word.find('=')), &Parameter::name);
    const auto subcommand = std::ranges::find(at.command->subcommands, word, &Command::name);
    if (at.next != nullptr) {
      at.next = nullptr;
    } else if (option != at.options.end()) {
      global = std::cmp_less(option - at.options.begin(), global_count);
      if (!(*option)->is_flag() && word == (*option)->name) at.next = *option;
    } else {
      global = false;
      subcommand != at.command->subcommands.end() ? enter(*subcommand) : void(++positionals);
    }
    if (global) at.global_words.push_back(word);
  }
  if (at.next == nullptr) at.next = Positional(*at.command, positionals);
  return at;
}

absl::StatusOr<std::vector<std::string>> NamesOnServer(const Command& root, const Position& at,
                                                       std::string_view current) {
  std::vector<std::string> words = at.global_words;
  words.emplace_back("ping");
  ASSIGN_OR_RETURN(const Invocation invocation, Parse(root, words));
  ASSIGN_OR_RETURN(const Context context,
                   Context::Create("", invocation.arguments, StoreUse::kExisting));
  const CallOptions call{.timeout = absl::Seconds(1)};

  std::vector<std::string> names;
  ASSIGN_OR_RETURN(const std::vector<RunInfo> runs, context.client().ListRuns(call));
  for (const RunInfo& run : runs) {
    if (at.next->suggest == Suggest::kRun) {
      names.push_back(run.name);
    } else if (!current.starts_with(run.name + "/")) {
      names.push_back(run.name + "/");
    } else {
      ASSIGN_OR_RETURN(const auto checkpoints, context.client().List(run.name, call));
      for (const CheckpointInfo& info : checkpoints) {
        names.push_back(info.name);
        for (const std::string& tag : info.tags)
          names.push_back(fmt::format("{}/{}", run.name, tag));
      }
      names.push_back(run.name + "/latest");
    }
  }
  return names;
}

Outcome SuggestWords(const Arguments& arguments, Context& /*context*/) {
  const std::vector<std::string>& words = arguments.List("WORD");
  const std::string& current = words.back();
  const Command root = RootCommand();
  const Position at = Follow(root, std::span(words).first(words.size() - 1));

  std::vector<std::string> candidates;
  if (current.starts_with('-')) {
    for (const Parameter* option : at.options) candidates.push_back(option->name);
    candidates.emplace_back("--help");
  } else if (at.next == nullptr) {
    for (const Command& command : at.command->subcommands) candidates.push_back(command.name);
  } else if (at.next->suggest == Suggest::kPath) {
    return kOfferFiles;
  } else if (at.next->suggest == Suggest::kNothing || at.next->suggest == Suggest::kServer) {
    candidates = at.next->choices;
  } else {
    ASSIGN_OR_RETURN(candidates, NamesOnServer(root, at, current));
  }
  for (const std::string& candidate : candidates) {
    if (candidate.starts_with(current)) Write(candidate + "\n");
  }
  return ExitCode::kOk;
}

template <const char* kScript>
Command ScriptCommand(const std::string& shell, std::string example) {
  return {.name = shell,
          .summary = "Print the script for " + shell,
          .examples = {std::move(example)},
          .run = [](const Arguments& /*arguments*/, Context& /*context*/) -> Outcome {
            Write(kScript);
            return ExitCode::kOk;
          },
          .store = StoreUse::kNone};
}

}  // namespace

Command CompletionCommand() {
  const std::vector<std::string> examples = {
      "completion bash > ~/.local/share/bash-completion/completions/shardkeep",
      "completion zsh > ~/.shardkeep.zsh  # and source that from ~/.zshrc",
      "completion fish > ~/.config/fish/completions/shardkeep.fish"};
  return {
      .name = "completion",
      .summary = "Set up shell completion",
      .examples = examples,
      .subcommands = {ScriptCommand<kBashScript>("bash", examples[0]),
                      ScriptCommand<kZshScript>("zsh", examples[1]),
                      ScriptCommand<kFishScript>("fish", examples[2]),
                      {.name = "suggest",
                       .summary = "List the ways to finish the last word; the scripts call this",
                       .parameters = {{.name = "WORD",
                                       .help = "The command line so far",
                                       .arity = Arity::kOneOrMore}},
                       .examples = {"completion suggest -- inspect llama/"},
                       .run = SuggestWords,
                       .store = StoreUse::kNone}}};
}

}  // namespace shardkeep::internal::cli

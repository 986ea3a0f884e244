#pragma once

#include <string_view>

// Each sends `shardtune completion SHELL --answer` the words after the program's name up to the cursor, one to a line.
// The answer's first line is "files" if a file's name may stand there too, after any "key=". Each further line is a
// whole word, a tab and its meaning. A word that ends in . or = is not finished.
namespace shardtune::cli {

constexpr std::string_view kBashCompletion = R"script(# Completion of shardtune for bash.
_shardtune() {
  local line=${COMP_LINE:0:COMP_POINT} words=() gap piece i
  # bash cuts words at = and : too. Join those that no space parts.
  for ((i = 0; i <= COMP_CWORD; i++)); do
    gap=${line%%[![:space:]]*}
    line=${line#"$gap"}
    piece=${line:0:${#COMP_WORDS[i]}}
    line=${line#"$piece"}
    if ((i == 0)) || [[ -n $gap ]]; then words+=("$piece"); else words[-1]+=$piece; fi
  done

  local kept=${words[-1]%"$2"} files word
  COMPREPLY=()
  {
    read -r files
    while IFS=$'\t' read -r word _; do
      [[ $word == *[.=] ]] || word+=' '
      COMPREPLY+=("${word#"$kept"}")
    done
  } < <(printf '%s\n' "${words[@]:1}" | "${1/#\~\//$HOME/}" completion bash --answer 2>/dev/null)

  if ((${#COMPREPLY[@]} == 0)); then
    [[ $files != files ]] || compopt -o default
    return 0
  fi
  compopt -o nospace
  [[ $files == files ]] || return 0
  # Beside other words, bash would not quote names or mark folders.
  while IFS= read -r word; do
    if [[ -d $word ]]; then printf -v word '%q/' "$word"; else printf -v word '%q ' "$word"; fi
    COMPREPLY+=("$word")
  done < <(compgen -f -- "$2")
}
complete -F _shardtune shardtune
)script";

constexpr std::string_view kZshCompletion = R"script(#compdef shardtune
_shardtune() {
  local -a lines finished unfinished
  local line word outcome=1
  lines=("${(@f)$(print -rl -- "${(@Q)words[2,CURRENT-1]}" "$PREFIX" |
    "${${(Q)words[1]}/#\~\//$HOME/}" completion zsh --answer 2>/dev/null)}")
  compset -P 1 '[^/=]##='
  for line in "${(@)lines[2,-1]}"; do
    word=${${line%%$'\t'*}#$IPREFIX}
    line=${line#*$'\t'}
    if [[ $word == *[.=] ]]; then
      unfinished+=("${word//:/\\:}${line:+:$line}")
    else
      finished+=("${word//:/\\:}${line:+:$line}")
    fi
  done
  _describe argument finished && outcome=0
  _describe key unfinished -S '' -Q && outcome=0
  [[ $lines[1] == files ]] && _files && outcome=0
  return outcome
}
if [[ $funcstack[1] == _shardtune ]]; then _shardtune "$@"; else compdef _shardtune shardtune; fi
)script";

constexpr std::string_view kFishCompletion = R"script(# Completion of shardtune for fish.
function __shardtune_complete
    set -l words (commandline --current-process --cut-at-cursor --tokenize)
    set -l word (commandline --current-token --cut-at-cursor)
    set -l program (string replace --regex '^~/' $HOME/ -- $words[1])
    set -l lines (printf '%s\n' $words[2..] "$word" | $program completion fish --answer 2>/dev/null)
    string join \n -- $lines[2..]
    # fish's own files, as it completes them for a command that it does not know.
    test "$lines[1]" = files; or return 0
    set -l key (string match --regex -- '^[^/=]+=' "$word"; or echo)
    printf '%s\n' $key(complete --do-complete "__shardtune_files "(string replace --regex -- '^[^/=]+=' '' "$word"))
end
complete --command shardtune --erase
complete --command shardtune --no-files --arguments '(__shardtune_complete)'
)script";

}  // namespace shardtune::cli

# Fails if an instruction set's objects could have their code run on a machine that lacks the set:
# through a symbol outside its namespace, which the linker may share, or through an initialiser.
execute_process(COMMAND ${NM} --defined-only ${OBJECTS} OUTPUT_VARIABLE listing
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [A-Zu] [^\n]+| t _GLOBAL__sub_I[^\n]+" symbols "${listing}")
if(NOT symbols)
  message(FATAL_ERROR "No symbols were found in ${OBJECTS}.")
endif()
string(LENGTH ${SET} length)
list(FILTER symbols EXCLUDE REGEX "^ [A-Zu] _Z+NK?7ortcore3cpu${length}${SET}|DW.ref.__gxx")
if(symbols)
  message(FATAL_ERROR "These symbols are outside ortcore::cpu::${SET}: ${symbols}")
endif()

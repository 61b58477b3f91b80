# ddpl's worker channel in Julia, with the standard library alone. Include it, and after each step:
#
#     if checkpoint_due(step)
#         save(step)
#         checkpoint_done(step)  # exits here if the job is stopping
#     end

using Sockets

const DDPL = connect(ENV["DDPL_SOCKET"])

function ask(message)
    println(DDPL, message)
    reply = match(r"\"type\":\"(\w+)\"", readline(DDPL))
    isnothing(reply) ? exit(1) : reply[1]
end

ask("""{"type":"hello","version":1}""")

checkpoint_due(step) = ask("""{"type":"step","step":$step}""") != "continue"
checkpoint_done(step) = ask("""{"type":"saved","step":$step}""") == "stop" && exit(0)

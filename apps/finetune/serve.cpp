#include "base/error.h"
#include "base/strings.h"
#include "commands.h"
#include "dist/rank.h"
#include "ranks.h"
#include "serve/http.h"

namespace finetune {

int run_serve(const Options& options) {
  ServeSettings settings = options.serving;
  settings.batch_size = options.batch_size;
  settings.api_key = environment("FINETUNE_API_KEY");
  const Access access(settings);
  const int code = run_on_model_ranks(options, [&](const TrainedRun& /*last*/, const Placement& place) {
    std::vector<TrainedRun> runs;
    for (const std::string& path : options.model_paths) runs.emplace_back(path, options.config);
    settings.sees_pictures =
        std::ranges::any_of(runs, [](const TrainedRun& run) { return run.text().pictures->sees(); });
    std::optional<HttpServer> server;
    if (place.world.rank == 0) server.emplace(settings, access);  // a port that is in use shows before the models load
    Service service(runs, place, settings);
    arm_stop();
    try {
      if (server) server->start(service);
      if (server && options.json) fmt::print("{}\n", dump_json({{"url", server->url()}}));
      flush_output();
      service.run([] { return stop_signal() != 0; });
    } catch (const std::exception&) {
      server.reset();  // its threads use the service
      throw;
    }
    server.reset();
  });
  return code == 0 && stop_signal() != 0 ? exit_code_for_signal(stop_signal()) : code;
}

}  // namespace finetune
